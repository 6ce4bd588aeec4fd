"""Monitoring: the stages' counters, the load report, and the heartbeats that show a process has not hung."""
