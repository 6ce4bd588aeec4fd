"""From photos to tensors, and from tensors to files."""
