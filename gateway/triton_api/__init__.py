"""Triton's HTTP routes, under `/v2`.

The gateway serves them, since Triton's own HTTP server has no limits and accepts requests from any web page.
"""
