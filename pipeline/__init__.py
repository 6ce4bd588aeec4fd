"""How an image is generated. Nothing here knows of Triton or of a server, so it runs in a test or a notebook.

Start with `generation.py`, which has the whole sequence.
"""
