"""The server's log. `record.py` gathers what is known of a request, and `output.py` writes the lines."""
