"""Ray's driver. It connects to Ray, runs the preflight checks, and then each unfinished stage of its jobs.

`jobs/run/driver_process.py` starts it, and says why it is a process of its own.
"""

import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from jobs.ray.launcher import RayLauncher
from jobs.ray.preflight import Preflight, healthy_nodes
from jobs.run.driver_process import DoctorRequest
from jobs.run.job import Job
from jobs.run.launcher import Role, StartTimeout, WorkersFailed
from jobs.run.placement import choose_placement
from jobs.run.ranks import Rank, join_process_group
from jobs.run.scheduling import run_unfinished
from pipeline.config.resources import Resources
from pipeline.core.errors import WAIT_OUT_OUTAGES, BatonError, one_line
from pipeline.store.folders import TRUST_VARIABLE
from pipeline.store.runs import Run

_HEARTBEAT_SECONDS = 10


def run_jobs(jobs: Sequence[Job], address: str | None, scratch: Path) -> None:
    threading.Thread(target=_send_heartbeats, args=([job.run for job in jobs],), daemon=True).start()
    stages = [stage for job in jobs for stage in job.unfinished()]
    variables = {TRUST_VARIABLE: str(int(jobs[0].recipe.trust_remote_code)), WAIT_OUT_OUTAGES: "1"}
    launcher = RayLauncher.connect(stages, address, scratch, variables)
    launcher.checked_nodes(jobs[0])
    run_unfinished(jobs, launcher)


def _send_heartbeats(runs: Sequence[Run]) -> None:
    """A run is alive while its driver is, even if the command that started it has been suspended."""
    while True:
        for run in runs:
            with suppress(BatonError, OSError):
                run.write_driver_record()
        time.sleep(_HEARTBEAT_SECONDS)


def run_doctor(request: DoctorRequest, scratch: Path) -> dict[str, Any]:
    """Run the preflight checks, and time an all-reduce among as many workers as a stage gets by default.

    Returns a `ClusterReport`, as JSON for the supervisor.
    """
    launcher = RayLauncher.connect(request.stages, request.address, scratch, {TRUST_VARIABLE: "0"})
    launcher.check_capacity(request.stages)
    preflight = Preflight.of(request.marker, request.stages, request.external_inputs)
    nodes = healthy_nodes(preflight)
    # On CPUs the default would leave most nodes untried, so put one worker on each.
    workers = None
    if len(nodes) > 1 and not any(node.gpus for node in nodes):
        workers = sum(node.cpus > 0 for node in nodes)
    placement = choose_placement(Resources(workers=workers or None, timeout="2min"), nodes)
    try:
        results = launcher.launch({"probes": Role(placement, partial(_probe_main, placement.timeout))})
    except StartTimeout:
        raise BatonError(f"Ray could not place {placement.workers} workers. Other jobs may hold its nodes.") from None
    except WorkersFailed as failure:
        cause = one_line(failure.causes[0])
        raise BatonError(f"An all-reduce among {placement.workers} workers failed: {cause}") from None
    backend = "nccl" if placement.gpu else "gloo"
    return {
        "nodes": [{"host": node.host, "cpus": node.cpus, "gpus": node.gpus} for node in nodes],
        "versions": preflight.software,
        "collective": {"workers": placement.workers, "backend": backend, **results["probes"][0]},
    }


def _probe_main(timeout_seconds: float, rank: Rank) -> dict[str, Any]:
    pg = join_process_group(rank, timeout_seconds)
    from pipeline.core.probe import probe
    from pipeline.models.compilation import can_compile

    return asdict(probe(pg)) | {"can_compile": all(pg.all_gather(can_compile(pg.device.type)))}
