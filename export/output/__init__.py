"""Writes an export's files into a staging folder, reusing those that are still up to date."""
