"""OpenAI's images API, under `/v1`.

`routes.py` hands a request to `responses.py`, which calls `requests.py`, `generation.py` and `postprocessing.py`.
"""
