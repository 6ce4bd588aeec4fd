"""The Triton models, on its Python backend. These modules can be imported only inside Triton.

A request goes through `prepare.py`, `denoise.py` and `finish.py`. Users' repositories import the model classes by name,
so those classes and their modules can't be renamed.
"""
