"""`make bench-gpu`. It needs only PyTorch, diffusers and transformers: no Triton, no network and no installing."""
