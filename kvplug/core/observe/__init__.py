"""Statistics, events and the status. The request path only hands them records; see `recorder.py`."""
