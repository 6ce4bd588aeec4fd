"""Prompts: tokenising them, AUTOMATIC1111's syntax, and caching and weighting their embeddings."""
