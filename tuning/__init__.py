"""Measures a server with the user's own traffic: load tests for `ops bench`, and the search of `ops tune`."""
