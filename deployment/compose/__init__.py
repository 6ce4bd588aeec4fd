"""Builds the image and writes the compose file for `ops deploy compose`."""
