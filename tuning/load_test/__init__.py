"""Runs NVIDIA's perf_analyzer against a server, and reports throughput and latency."""
