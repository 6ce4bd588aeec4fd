"""Stored jobs: requests that are submitted now and collected later.

`submission.py` stores one, `runner.py` runs it, and `routes.py` answers for it. `background.py` keeps the runner and
the webhooks going.
"""
