"""The Triton servers behind the gateway."""

from .pool import Replicas
from .replica import Job

__all__ = ["Job", "Replicas"]
