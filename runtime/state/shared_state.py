"""The entry point to all that a server's processes share."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from ..scheduling.admission import AdmissionController
from ..scheduling.cost_model import CostModel
from ..scheduling.fair_share import FairShare
from ..scheduling.service_rate import ServiceRate
from . import counter_table, job_id_table, preview_table, record_table, request_table
from .database import Database
from .record_table import RecordTable
from .server_status import ServerStatus
from .unreported_usage import UnreportedUsage

_SCHEMA = request_table.SCHEMA + job_id_table.SCHEMA + counter_table.SCHEMA + record_table.SCHEMA + preview_table.SCHEMA


@dataclass(frozen=True)
class LoadedPipeline:
    """What the metrics need to know of a pipeline that has been loaded."""

    devices: list[str]
    graphs: list[str]


@dataclass(frozen=True)
class OverlapLimit:
    """The part of a calibration that is not a cost model. It is stored last, so it also says that there is one."""

    area: int


class SharedState:
    """Each of Triton's Python processes opens one on the same run folder, and so does the supervisor."""

    def __init__(self, run_folder: Path, one_connection: bool = False) -> None:
        """Threads may share it. With `one_connection` they must take turns, and `has_changed` is the same for all."""
        self._database = database = Database(run_folder, _SCHEMA, one_connection)
        self.status = ServerStatus(database)
        self.requests = request_table.RequestTable(database)
        self.job_ids = job_id_table.JobIdTable(database)
        self.counters = counter_table.CounterTable(database)
        self.previews = preview_table.PreviewTable(database)
        self.unreported_usage = UnreportedUsage(database)
        # By the pipeline's name.
        self.pipelines = RecordTable(database, LoadedPipeline)
        # By device.
        self.service_rates = RecordTable(database, ServiceRate)
        self.admission_controllers = RecordTable(database, AdmissionController)
        self.fair_shares = RecordTable(database, FairShare)
        # By the keys that CostEstimates makes.
        self.cost_models = RecordTable(database, CostModel)
        self.overlap_limits = RecordTable(database, OverlapLimit)

    def transaction(self) -> AbstractContextManager[None]:
        """Makes all that the block reads and writes one atomic change."""
        return self._database.transaction()

    def has_changed(self) -> bool:
        """Whether another process or thread has written since this thread last asked."""
        return self._database.has_changed()
