"""The HTTP server in front of Triton: OpenAI's images API, Triton's and TorchServe's routes, and the web page.

`factory.py` builds a gateway. A request passes `http/connections.py` and `access.py`, reaches a route that `app.py`
lists, and goes on to a Triton server through `replicas/`, or to `store/` through `jobs/`. The gateway calls Triton only
through `client/`, and decodes no input image's pixels.
"""
