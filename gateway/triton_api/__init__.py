"""Triton's HTTP routes, under `/v2`. Triton's own server for them has no limits, and serves any web page."""
