"""How library code tells its caller of progress, without knowing where the text goes."""

from collections.abc import Callable

# Takes one line of text for the user.
Report = Callable[[str], None]
