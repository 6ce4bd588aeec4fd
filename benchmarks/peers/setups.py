"""The ways in which the peers are set up."""

from typing import NamedTuple

# The peers' own limits would cut a slow machine's requests short.
NO_TIMEOUT = 3600


class Setup(NamedTuple):
    server: str
    workers: int
    # Of each worker. 0 leaves them as the server does.
    threads: int
    batch: int = 1
    # TorchServe's. BentoML learns its own.
    delay_ms: int = 0
    timeout: int = NO_TIMEOUT
    as_reported: bool = False

    @property
    def label(self) -> str:
        workers = f"{self.workers} worker{'s' * (self.workers > 1)}"
        threads = f" of {self.threads} thread{'s' * (self.threads > 1)}" if self.threads else ""
        batch = f", batch {self.batch}" if self.batch > 1 else ""
        delay = f", {self.delay_ms} ms delay" if self.delay_ms else ""
        return f"{self.server}{' as reported' * self.as_reported}: {workers}{threads}{batch}{delay}"


TORCHSERVE_AS_REPORTED = Setup("TorchServe", 3, 0, batch=5, delay_ms=3000, as_reported=True)
# Adaptive batching, and all else as it comes.
BENTOML_AS_REPORTED = Setup("BentoML", 1, 0, batch=8, timeout=60, as_reported=True)


def setups_to_try(cores: int, on_gpu: bool, is_small: bool) -> list[Setup]:
    """A large model gets fewer: each takes minutes, each worker holds its weights, and on a CPU no batch pays."""
    most = min(cores, 8 if is_small else 2)
    layouts = [(1, 0), (2, 0)] if on_gpu else [(most, cores // most), (1, cores)]
    setups = [TORCHSERVE_AS_REPORTED, BENTOML_AS_REPORTED]
    for server in ("TorchServe", "BentoML"):
        setups += [Setup(server, *layout) for layout in layouts]
        if is_small or on_gpu:
            delay = 20 if server == "TorchServe" else 0
            setups += [Setup(server, *layouts[0], batch, delay) for batch in (4, 8)]
            setups.append(Setup(server, *layouts[1], 8, delay))
    return list(dict.fromkeys(setups))
