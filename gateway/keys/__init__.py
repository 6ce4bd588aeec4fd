"""API keys, as requests meet them: who is calling, what that key may do, and what it has used.

No request waits for the database. `sync.py` keeps the copies in memory up to date.
"""
