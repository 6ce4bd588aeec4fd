"""The part of an export that happens on the GPU that will serve it."""
