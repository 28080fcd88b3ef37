"""What commands print: tables, progress, JSON answers and errors."""
