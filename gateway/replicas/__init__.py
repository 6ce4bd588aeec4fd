"""The Triton servers behind the gateway. `dispatcher.py` runs a job on one of them, and `pool.py` queries them all."""
