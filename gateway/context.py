"""The objects that all the routes on one port share."""

from collections.abc import Sequence

from .http.bodies import BodyLimiter
from .jobs.stored_jobs import StoredJobs
from .keys.meter import UsageMeter
from .replicas.dispatcher import JobDispatcher
from .replicas.pool import ReplicaPool


class GatewayContext:
    """What a route works with: `pool` to query Triton, `dispatcher` to run a job, and `body_limiter` to read a body."""

    def __init__(
        self, urls: Sequence[str], meter: UsageMeter, service: str | None = None, retries: bool = True
    ) -> None:
        """The replicas are `urls`, and every address of the host name in `service`. See JobDispatcher for `retries`."""
        self.pool = ReplicaPool(urls, service)
        self.dispatcher = JobDispatcher(self.pool, meter, retries)
        self.body_limiter = BodyLimiter()
        # Triton's HTTP port has none.
        self.stored_jobs: StoredJobs | None = None
