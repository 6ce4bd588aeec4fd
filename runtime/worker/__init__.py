"""One device's worker: it holds a pipeline's graphs, and batches pictures through them. It imports no Triton."""
