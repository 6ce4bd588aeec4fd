"""Finding, starting and stopping Triton."""
