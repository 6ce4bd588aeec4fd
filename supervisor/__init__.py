"""Starts Triton, watches its processes, restarts it after a fault, and reloads pipelines."""
