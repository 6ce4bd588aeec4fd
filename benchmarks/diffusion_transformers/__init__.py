"""`make bench-transformers`."""
