"""`python -m sdtriton.ops`, by which one command runs another in a process of its own."""

from .cli import main

main()
