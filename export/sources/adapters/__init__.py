"""Reads the LoRAs and textual inversions that the user adds to a model, and fuses them into its weights."""
