"""The checks behind `ops doctor`."""
