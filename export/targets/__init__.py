"""A module for each kind of hardware. See target.py."""
