"""TorchServe's inference routes, `/predictions/{name}` and `/ping`, so that its callers need no change.

`routes.py` reads a body with `bodies.py`, and turns its fields into a pipeline's inputs with `requests.py`.
"""
