"""The browser app. It parses and renders; what it does lies in `api`."""
