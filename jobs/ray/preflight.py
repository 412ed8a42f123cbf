"""Preflight checks: every node must have the same store, data and software as the driver."""

import hashlib
import socket
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path
from typing import Self

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from jobs.ray.cluster import nodes
from jobs.run.job import Job
from jobs.run.placement import Node
from pipeline.config.recipe import StageSpec
from pipeline.core.errors import BatonError, UsageError
from pipeline.core.hardware import library_versions
from pipeline.data.sources import list_files
from pipeline.io.files import DataFile
from pipeline.io.paths import AnyPath
from pipeline.io.urls import is_remote
from pipeline.store.inputs import Folder, Input

_PACKAGES = ("jobs", "pipeline", "stages")  # The code that workers run.
_MAX_HOSTS_SHOWN = 3
_TIMEOUT_SECONDS = 300

_passed: set[str] = set()  # The markers of the runs whose checks this process has passed.


@dataclass(frozen=True)
class Preflight:
    """What the driver expects every node to see."""

    marker: AnyPath  # A file that has only just been written to the store.
    files: list[DataFile]
    inputs: list[Input]
    software: dict[str, str]

    @classmethod
    def of(cls, marker: AnyPath, stages: Sequence[StageSpec], external_inputs: Sequence[Input]) -> Self:
        """Build the checks for these stages. Only the first and last file of each source are checked."""
        sources = [list_files(source) for stage in stages for source in stage.data()]
        ends = {file.location: file for files in sources for file in (files[0], files[-1])}
        local: list[Input] = [
            source_input
            for source_input in external_inputs
            if isinstance(source_input, Folder) and not is_remote(source_input.name)
        ]
        return cls(marker, list(ends.values()), local, _software())

    @classmethod
    def of_job(cls, job: Job) -> Self:
        return cls.of(job.run.root / "run.json", job.unfinished(), list(job.external_inputs.values()))

    def check_late_node(self) -> None:
        """Check a node that may have joined after preflight. Data is skipped, since reading it reveals any fault."""
        if str(self.marker) in _passed:
            return
        faults = replace(self, files=[], inputs=[]).failures()
        if faults:
            raise UsageError(f"Preflight failed on {socket.gethostname()}, {faults[0]}.")
        _passed.add(str(self.marker))

    def failures(self) -> list[str]:
        """Run the checks on this node, and describe each one that fails."""
        faults = []
        software = _software()
        for name in sorted(software.keys() | self.software.keys()):
            version = software.get(name, "missing")
            head_version = self.software.get(name, "missing")
            if version != head_version:
                faults.append(
                    f"{name} is {version}, and on the head it is {head_version}. Install the same on every node"
                )
        try:
            if not self.marker.exists():
                faults.append(
                    f"the store is not the head's, as it has no {self.marker}. "
                    "Use a disk that all nodes share, or object storage"
                )
        except (BatonError, OSError) as error:
            faults.append(f"the store cannot be reached: {error}")
        paths = [Path(source.name) for source in self.inputs]
        faults += [f"there is no {path}" for path in paths if not path.exists()]
        return faults + list(filter(None, map(_check_file, self.files)))


def _check_file(file: DataFile) -> str | None:
    try:
        with file.open() as stream:
            stream.seek(max(0, file.size - 1))
            if file.size and len(stream.read(2)) != 1:
                return f"{file.name} differs from the head's in size"
    except (BatonError, OSError) as error:
        return f"the data cannot be read ({error}). `baton submit` puts local files into the store"
    return None


def _software() -> dict[str, str]:
    """Return the library versions, and a hash of Baton's source in place of its version.

    A suffix such as `+cpu` is ignored, since a head node often has torch's CPU build.
    """
    versions = {name: version.partition("+")[0] for name, version in library_versions().items()}
    sources = [path for name in _PACKAGES for path in sorted(Path(import_module(name).__path__[0]).rglob("*.py"))]
    return versions | {"baton-lm": hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()[:12]}


def healthy_nodes(preflight: Preflight) -> list[Node]:
    """Run preflight on every node, and return those that answer. Ray lists a dead node for a while, so this waits."""
    check = ray.remote(num_cpus=0, max_retries=0)(Preflight.failures)
    pending = {
        node: check.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node.id, soft=False)).remote(preflight)
        for node in nodes()
    }
    answering = []
    hosts = defaultdict(list)  # By fault.
    for node, result in pending.items():
        try:
            faults = ray.get(result, timeout=_TIMEOUT_SECONDS)
            answering.append(node)
        except (ray.exceptions.RayTaskError, ray.exceptions.RuntimeEnvSetupError) as error:
            last_line = str(error).strip().rpartition("\n")[2]
            faults = [f"Baton cannot start there: {last_line:.300}"]
        except ray.exceptions.GetTimeoutError:
            faults = ["the checks hang, as they do on a disk that has stopped answering"]
        except ray.exceptions.RayError:
            continue
        for fault in faults:
            hosts[fault].append(node.host)
    if hosts:
        lines = (f"\n  on {_format_hosts(affected)}: {fault.rstrip('.')}." for fault, affected in hosts.items())
        raise UsageError(f"Preflight failed:{''.join(lines)}")
    return answering


def _format_hosts(hosts: list[str]) -> str:
    more = f" and {len(hosts) - _MAX_HOSTS_SHOWN} more" if len(hosts) > _MAX_HOSTS_SHOWN else ""
    return ", ".join(hosts[:_MAX_HOSTS_SHOWN]) + more
