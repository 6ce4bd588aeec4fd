"""The Triton servers behind the gateway."""

from .job import Job
from .pool import Replicas

__all__ = ["Job", "Replicas"]
