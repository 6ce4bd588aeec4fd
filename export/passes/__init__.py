"""Passes that rewrite an ONNX graph after it has been traced. They leave its weights on disk."""
