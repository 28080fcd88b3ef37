"""Everything that needs torch. Private. The `requests` modules and the schedule load without it."""
