"""Turns a diffusers model into a Triton model repository. Private: use `ops export`."""
