"""The parent's end of the processes in which torch runs."""
