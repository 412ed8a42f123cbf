"""Every use of Ray's private interfaces, which is why its version is pinned."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import ray
from ray._private.node import Node
from ray._private.utils import get_num_cpus
from ray.autoscaler.v2.utils import is_autoscaler_v2
from ray.core.generated.autoscaler_pb2 import GetClusterStatusReply
from ray.job_submission import JobSubmissionClient

_REQUEST_SECONDS = 30


def available_cpus() -> int:
    """The number of CPUs, within the container's limits if there are any."""
    return max(1, get_num_cpus())


def init_embedded(scratch: Path, **options: Any) -> None:
    """`ray.init`, without the dashboard's process and the autoscaler's monitor.

    Even with the dashboard and usage statistics off, Ray starts the dashboard's process, whose one remaining job is to
    ask the cloud metadata addresses where it is running. No setting turns that off.
    """
    start_api_server = Node.start_api_server
    start_monitor = Node.start_monitor
    Node.start_api_server = Node.start_monitor = lambda *_, **__: None
    try:
        ray.init("local", include_dashboard=False, _temp_dir=str(scratch), **options)
    finally:
        Node.start_api_server = start_api_server
        Node.start_monitor = start_monitor


def has_autoscaler() -> bool:
    return is_autoscaler_v2(gcs_client=_gcs())


def autoscaler_can_place(group: Any, seconds: int) -> bool:
    """Whether the autoscaler can fit the placement group. It publishes no limits, only which groups are infeasible."""
    deadline = time.monotonic() + seconds
    pending_since = None
    while time.monotonic() < deadline:
        if group.wait(1):
            return True
        status = GetClusterStatusReply.FromString(_gcs().get_cluster_status(timeout_s=_REQUEST_SECONDS))
        cluster = status.cluster_resource_state
        autoscaler = status.autoscaling_state
        if pending_since is None and _among(group, cluster.pending_gang_resource_requests):
            pending_since = cluster.cluster_resource_state_version
        if pending_since is not None and autoscaler.last_seen_cluster_resource_state_version > pending_since:
            return not _among(group, autoscaler.infeasible_gang_resource_requests)
    return False


def _gcs() -> Any:
    return ray._private.worker.global_worker.gcs_client


def _among(group: Any, requests: Sequence[Any]) -> bool:
    return any(group.id.hex() in request.details for request in requests)


class JobServerClient(JobSubmissionClient):
    def _do_request(self, *arguments: Any, **options: Any) -> Any:
        """Add a timeout, since a head whose machine is lost never closes the connection."""
        return super()._do_request(*arguments, **{"timeout": 2 * _REQUEST_SECONDS} | options)

    def check_access(self) -> None:
        self._do_request("GET", "/api/jobs/").raise_for_status()
