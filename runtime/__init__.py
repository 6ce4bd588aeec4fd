"""What runs inside Triton. Private."""
