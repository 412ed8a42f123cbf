"""`baton doctor`: the preflight checks, and whether the interconnect can keep up with the devices."""

import tempfile
import uuid
from collections.abc import Callable
from pathlib import Path

from jobs.doctor.report import ClusterReport, Collective, DoctorReport
from jobs.doctor.trial import run_trial
from jobs.plan.estimates import estimates
from jobs.plan.plan import Plan
from jobs.run.driver_process import DoctorRequest, DriverProcess
from pipeline.core.errors import BatonError
from pipeline.io.paths import create, remove
from pipeline.store import Store
from pipeline.store.store import check_store

_TIMEOUT_SECONDS = 600
_LOG_TAIL_CHARACTERS = 2000
_TYPICAL_TOKENS = 8192  # On one worker, between two reductions of the gradients.
_TYPICAL_UTILISATION = 0.5  # Of a large matmul's throughput.


def diagnose(
    plan: Plan | None, store: Store, address: str | None, train: bool, log: Callable[[str], None]
) -> DoctorReport:
    """Run the preflight checks and a test all-reduce, and raise if either fails. With `train`, run a trial too."""
    cluster = _check_cluster(plan, store, address)
    tokens: dict[str, int | None] = {"A typical stage": _TYPICAL_TOKENS}
    if plan:
        tokens = {name: estimate.tokens_per_reduction for name, estimate in estimates(plan).items()}
    return DoctorReport(
        nodes=cluster.nodes,
        versions=cluster.versions,
        collective=cluster.collective,
        store=str(store.root),
        warnings=bandwidth_warnings(cluster.collective, tokens),
        trial=run_trial(store, address, cluster.collective, log) if train else None,
    )


def bandwidth_warnings(collective: Collective, tokens_by_stage: dict[str, int | None]) -> list[str]:
    """Warn of the stages that would spend longer on communication than on compute.

    Both grow with the model: a token costs 6 FLOPs a parameter, and a bf16 all-reduce sends 4 bytes a parameter.
    """
    bandwidth = collective.bytes_per_second
    if not bandwidth:
        return []
    break_even = (4 / bandwidth) / (6 / (_TYPICAL_UTILISATION * collective.flops))
    return [
        f"{stage} would spend about {break_even / tokens:.1f} times as long on communication as on compute, with "
        f"{tokens:,} tokens a worker between all-reduces at {bandwidth / 1e9:.3g} GB/s. Check that NCCL uses NVLink "
        "and RDMA (`NCCL_DEBUG=INFO`), or use fewer workers, a larger batch, or `resources.zero: 1`."
        for stage, tokens in tokens_by_stage.items()
        if tokens and tokens < break_even
    ]


def _check_cluster(plan: Plan | None, store: Store, address: str | None) -> ClusterReport:
    stages = list(plan.recipe.stages.values()) if plan else []
    external_inputs = list(plan.external_inputs.values()) if plan else []
    check_store(store.root)
    marker = store.root / f".{uuid.uuid4().hex}.probe"
    create(marker, b"")
    try:
        with (
            tempfile.TemporaryDirectory() as logs,
            DriverProcess.start(DoctorRequest(marker, stages, external_inputs, address), Path(logs)) as driver,
        ):
            if driver.running(_TIMEOUT_SECONDS):
                log = Path(logs, "driver.log").read_text(errors="replace")[-_LOG_TAIL_CHARACTERS:]
                raise BatonError(f"The checks did not end. Other jobs may hold the cluster. Ray's log ends:\n{log}")
            return ClusterReport.model_validate(driver.result())
    finally:
        remove(marker)
