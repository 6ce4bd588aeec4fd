apiVersion: v2
name: sdtriton
description: Stable Diffusion on NVIDIA Triton Inference Server, behind OpenAI's images API
version: 0.1.0
