"""Which run is making an artifact. A lease only saves work: the create-only commit is what keeps the store right."""

from contextlib import suppress
from typing import Annotated

from pydantic import Field

from pipeline.errors import Damaged
from pipeline.store.names import NAME
from pipeline.store.records import Record
from pipeline.store.runs import Run
from pipeline.store.work import Work

_Name = Annotated[str, Field(pattern=f"^{NAME}$")]


class Lease(Record):
    """Held for as long as the run lives. A successor writes the next number, so only one can succeed."""

    name: _Name
    run: _Name


def _last_number(work: Work) -> int:
    return max((int(path.stem) for path in work.root.glob("leases/[0-9]*.json")), default=0)


def _live_holder(work: Work, number: int) -> Run | None:
    with suppress(Damaged):
        if lease := Lease.read(work.root / "leases" / f"{number}.json"):
            run = Run(work.root.parent.parent / "runs" / lease.name / lease.run)
            return run if run.pulse().state == "running" else None
    return None


def holder(work: Work) -> Run | None:
    return _live_holder(work, _last_number(work))


def claim(work: Work, run: Run) -> Run:
    """Take the lease unless a live run has it. Returns the holder."""
    while True:
        number = _last_number(work)
        if current := _live_holder(work, number):
            return current
        if Lease(name=run.name, run=run.id).create(work.root / "leases" / f"{number + 1}.json"):
            return run
