"""The worker process, and the requests that it serves."""
