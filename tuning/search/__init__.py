"""Searches for the best-looking settings that meet a throughput and latency goal. Start reading at tuner.py."""
