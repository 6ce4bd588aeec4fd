"""Builds the image and runs the containers for `ops deploy compose`. Start reading at deploy.py."""
