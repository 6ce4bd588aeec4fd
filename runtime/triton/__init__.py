"""The Python-backend models. These modules can be imported only inside Triton."""
