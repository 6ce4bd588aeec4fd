"""AUTOMATIC1111's WebUI API, under `/sdapi/v1`, so that the programs written for it need no change.

`routes.py` checks a body with `fields.py`, and `generation.py` runs it. On the way, `translation.py` turns the fields
into a pipeline's inputs. What WebUI keeps for the whole server, `callers.py` keeps for each caller.
"""
