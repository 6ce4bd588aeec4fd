"""What a row measures, and how that is printed beside its goal."""

from dataclasses import dataclass

SD15, SDXL, PHOTOS, DEMO = "SD 1.5", "SDXL", "Five photos", "Demo model"
WORKER, TENSORRT = "worker on PyTorch", "worker on TensorRT"
EAGER, COMPILED, BLOCKS_COMPILED = "diffusers eager", "diffusers compiled", "diffusers, blocks compiled"

# Against diffusers in fp32.
LEAST_PSNR = 30
# By case and contender: how many times as fast the worker on PyTorch is to be.
_SPEED_GOALS = {(SD15, EAGER): 1.8, (SD15, COMPILED): 1.0}
_BUSY_GOAL = 0.95
# What the overloaded user sent to one L4, which made 10.
_PHOTOS_A_MINUTE = 40


@dataclass(frozen=True)
class Figure:
    case: str
    contender: str
    # Either the worst of the checked pictures,
    psnr: float | None = None
    # or the time for each picture, with the share of it in which the GPU was running a kernel.
    seconds: float | None = None
    busy: float | None = None


class Report:
    """A ratio is printed as soon as both of its sides are known."""

    def __init__(self) -> None:
        self._seconds: dict[str, dict[str, float]] = {}
        self.has_wrong_pictures = False

    def lines_for(self, figure: Figure) -> list[str]:
        name = f"{figure.case}, {figure.contender}"
        if figure.psnr is not None:
            self.has_wrong_pictures |= not figure.psnr >= LEAST_PSNR
            return [_line(f"{name}: dB against diffusers in fp32", figure.psnr, LEAST_PSNR)]
        assert figure.seconds
        lines = [_line(f"{name}: seconds a picture", figure.seconds)]
        is_ours = figure.contender in (WORKER, TENSORRT)
        if figure.case == PHOTOS:
            lines.append(_line(f"{name}: images per minute", 60 / figure.seconds, _PHOTOS_A_MINUTE * is_ours))
        if figure.busy is not None:
            has_goal = (figure.case, figure.contender) == (SD15, WORKER)
            lines.append(_line(f"{name}: GPU's busy share", figure.busy, _BUSY_GOAL * has_goal))
        self._seconds.setdefault(figure.case, {})[figure.contender] = figure.seconds
        return lines + self._ratios(figure.case, figure.contender)

    def _ratios(self, case: str, newest: str) -> list[str]:
        seconds, lines = self._seconds[case], []
        for ours in (WORKER, TENSORRT):
            for theirs in (EAGER, COMPILED, BLOCKS_COMPILED):
                if newest in (ours, theirs) and ours in seconds and theirs in seconds:
                    goal = _SPEED_GOALS.get((case, theirs), 0) * (ours == WORKER)
                    lines.append(_line(f"{case}, {ours}: times {theirs}", seconds[theirs] / seconds[ours], goal))
        return lines


def _line(name: str, value: float, least: float = 0) -> str:
    line = f"{name:<72}{value:>9.3f}"
    if not least:
        return line
    if value >= least:
        return f"{line}  goal: at least {least:g}, met"
    return f"{line}  goal: at least {least:g}, MISSED"
