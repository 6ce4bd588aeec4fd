"""The checks behind `ops doctor`. Start reading at checks.py."""
