"""Traces PyTorch models to ONNX in a safe precision, and checks the result against PyTorch."""
