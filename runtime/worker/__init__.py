"""One device's worker: it holds a pipeline's graphs, and batches jobs through them. It imports no Triton."""
