"""Formats the numbers in tuning's messages."""


def format_number(number: float) -> str:
    """Returns the number with at least three significant digits, and with no exponent if it is large."""
    if number >= 100:
        return f"{number:,.0f}"
    return f"{number:.3g}"
