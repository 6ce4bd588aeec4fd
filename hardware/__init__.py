"""What this machine has: cores, memory limits and GPUs."""
