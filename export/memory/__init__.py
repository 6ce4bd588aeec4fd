"""The memory plan: from a model's configs and the card, its limits, profiles, and each graph's engine and precision."""
