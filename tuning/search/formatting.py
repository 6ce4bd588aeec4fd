def figure(number: float) -> str:
    """To three digits or more, and never with an exponent for a large one."""
    return f"{number:,.0f}" if number >= 100 else f"{number:.3g}"
