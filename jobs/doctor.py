"""Checking a machine or a cluster, as a run would before it trains."""

import tempfile
import uuid
from pathlib import Path
from typing import Any

from jobs.driver_process import DoctorRequest, DriverProcess
from jobs.plan import Plan
from pipeline.core.errors import BatonError
from pipeline.core.paths import create, remove
from pipeline.store import Store
from pipeline.store.records import Record
from pipeline.store.store import check_store

_SECONDS = 600
_LOG_CHARACTERS = 2000


class DoctorReport(Record):
    store: str
    nodes: list[dict[str, Any]]
    versions: dict[str, str]
    collective: dict[str, Any]


def diagnose(plan: Plan | None, store: Store, address: str | None) -> DoctorReport:
    """Raises what is wrong."""
    stages, outside = (list(plan.recipe.stages.values()), list(plan.outside.values())) if plan else ([], [])
    check_store(store.root)
    create(marker := store.root / f".{uuid.uuid4().hex}.probe", b"")
    try:
        with (
            tempfile.TemporaryDirectory() as logs,
            DriverProcess.start(DoctorRequest(marker, stages, outside, address), Path(logs)) as driver,
        ):
            if driver.running(_SECONDS):
                log = Path(logs, "driver.log").read_text(errors="replace")[-_LOG_CHARACTERS:]
                raise BatonError(f"The checks did not end. Other jobs may hold the cluster. Ray's log ends:\n{log}")
            return DoctorReport(store=str(store.root), **driver.result())
    finally:
        remove(marker)
