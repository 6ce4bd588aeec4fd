"""Serves a pipeline inside Triton.

`triton/` has the stages that a request goes through, and `worker/` runs its steps. `scheduling/` has the rules for
admission and batching, `state/` what the processes share, and `monitoring/` the counters and the load report.
"""
