"""Runs NVIDIA's perf_analyzer against a server, and reports throughput and latency. Start reading at runner.py."""
