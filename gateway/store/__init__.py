"""The store: all that a gateway keeps across restarts, and shares with other gateways.

Its records are in SQLite or PostgreSQL, and its files in a folder or an S3 bucket. No SQL exists outside this package.
`store.py` is the way in.
"""
