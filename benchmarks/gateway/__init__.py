"""The gateway's benchmarks, which `make bench-gateway` runs."""
