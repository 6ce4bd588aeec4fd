"""`make bench`: SD 1.5's architecture, served, beside diffusers."""
