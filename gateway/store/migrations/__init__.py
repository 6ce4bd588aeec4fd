"""Alembic's migrations. Each file in `versions/` makes one format version of the store from the one before."""
