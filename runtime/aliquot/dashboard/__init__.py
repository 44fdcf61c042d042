"""The HTTP server for the dashboard, metrics and jobs. It has no Python API."""
