"""What `baton doctor` finds. These records are its JSON."""

from pydantic import Field

from pipeline.store.details import StoredSetup
from pipeline.store.records import Record


class NodeSummary(Record):
    host: str
    cpus: int
    gpus: int


class Collective(Record):
    """A test all-reduce and a large matmul, on as many workers as a stage gets by default."""

    workers: int
    backend: str
    hardware: str
    bytes_per_second: float | None  # The bus bandwidth. A lone worker has none.
    flops: float  # Of one worker.
    can_compile: bool


class ClusterReport(Record):
    """What the driver measures on a cluster that has passed the preflight checks."""

    nodes: list[NodeSummary]
    versions: dict[str, str]
    collective: Collective


class StageResult(Record):
    """What a stage of the trial measured. The memory is rank 0's: its GPU's or, on CPU, its process's peak so far."""

    state: str
    setup: StoredSetup | None = None
    tokens_per_second: float | None = None
    mfu: float | None = None
    peak_bytes: int | None = None
    estimated_bytes: int | None = None


class Trial(Record):
    """The results of `--train`. It has passed if there are no faults."""

    stages: dict[str, StageResult]
    fast_paths: dict[str, str | None]  # The reason for which each one fell back, if it did.
    resumed_from: int | None
    faults: list[str]


class DoctorReport(ClusterReport):
    store: str
    warnings: list[str] = Field(default_factory=list)
    trial: Trial | None = None
