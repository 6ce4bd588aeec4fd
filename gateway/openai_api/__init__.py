"""OpenAI's images API, under `/v1`.

`routes.py` hands a request to `handler.py`, which calls `requests.py`, `job_group.py` and `postprocessing.py`.
"""
