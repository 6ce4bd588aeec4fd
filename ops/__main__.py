"""Lets one command run another in a process of its own, as `python -m sdtriton.ops`."""

from .cli import main

main()
