"""Turns a diffusers model into a Triton model repository. Start reading at orchestration.py.

An export finds the model (sources/), works out what it is (models/), and plans its memory (memory/). It then traces
each graph to ONNX (tracing/), adapts it to the hardware (targets/, with passes/), and writes the files (output/).

This package is private: users run `ops export`.
"""
