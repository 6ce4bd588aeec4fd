"""`make bench-loras`: what LoRAs per request cost."""
