"""LoRAs that each request chooses. Their low-rank factors are inputs of the graphs, so no weight ever changes.

`layout.py` says where each layer's factors lie in those inputs. client/loras.py reads a request's choice, `files.py`
stores the LoRAs, `cache.py` keeps them in memory, and `inputs.py` puts them into each call.
"""
