"""Times several ways of drawing the same picture."""

import time

from sdtriton.client.fields import Values
from sdtriton.ops.options import tell

from .contenders import Draw


def race(contenders: dict[str, Draw], request: Values, rounds: int) -> dict[str, float]:
    """Each one's best time, since whatever else the machine does can only add to it."""
    for draw in contenders.values():
        draw({**request, "steps": 2})
    times: dict[str, list[float]] = {name: [] for name in contenders}
    # They take turns, in an order that reverses, so that a drift in the machine's speed falls on all alike.
    for number in range(rounds):
        for name in list(contenders)[:: -1 if number % 2 else 1]:
            start = time.perf_counter()
            contenders[name](request)
            times[name].append(time.perf_counter() - start)
            tell(f"Round {number + 1}, {name}: {times[name][-1]:.2f} s")
    return {name: min(values) for name, values in times.items()}
