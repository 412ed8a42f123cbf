"""Every use of Ray's private interfaces, which is why its version is pinned."""

import os
import time
from collections.abc import Mapping, Sequence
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
    start_api_server, start_monitor = Node.start_api_server, Node.start_monitor
    Node.start_api_server = Node.start_monitor = lambda *_, **__: None
    try:
        ray.init("local", include_dashboard=False, _temp_dir=str(scratch), **options)
    finally:
        Node.start_api_server, Node.start_monitor = start_api_server, start_monitor


def session_folder() -> str:
    return ray.get_runtime_context().worker.node.get_session_dir_path()


def fit(trainer: Any, environment: Mapping[str, str]) -> Any:
    """`trainer.fit()`, but several seconds sooner. Returns rank 0's result.

    Ray Train would start actors for Ray Data, for clean-up and for autoscaling, none of which Baton needs. A runtime
    environment also slows an actor's start, so the controller gets its `environment` variables afterwards.
    """
    from ray.train.v2._internal.constants import get_env_vars_to_propagate
    from ray.train.v2._internal.execution.controller import TrainController
    from ray.train.v2._internal.execution.failure_handling import create_failure_policy
    from ray.train.v2._internal.execution.scaling_policy import create_scaling_policy
    from ray.train.v2._internal.util import ObjectRefWrapper

    policy: Any = create_scaling_policy(trainer.scaling_config)
    policy._send_resource_request = policy._maybe_send_resource_request = policy._cancel_resource_request = lambda: None
    unused = ("DatasetsCallback", "PlacementGroupCleanerCallback")
    this_node = {ray._raylet.RAY_NODE_ID_KEY: ray.get_runtime_context().get_node_id()}
    controller: Any = ray.remote(num_cpus=0, label_selector=this_node)(TrainController).remote(
        train_fn_ref=ObjectRefWrapper(trainer._get_train_func()),
        scaling_policy=policy,
        failure_policy=create_failure_policy(trainer.run_config.failure_config),
        train_run_context=trainer.train_run_context,
        callbacks=[each for each in trainer._create_default_callbacks() if type(each).__name__ not in unused],
    )
    variables = get_env_vars_to_propagate() | dict(environment)
    try:
        ray.get(controller.__ray_call__.remote(lambda _: os.environ.update(variables)))
        ray.get(controller.run.remote())
        result = ray.get(controller.get_result.remote())
    finally:
        ray.kill(controller)  # An error's traceback would keep its handle, and so its process, alive.
    if result.error:
        raise result.error
    return result.return_value


def has_autoscaler() -> bool:
    return is_autoscaler_v2(gcs_client=_gcs())


def autoscaler_can_place(group: Any, seconds: int) -> bool:
    """Whether the autoscaler can fit the placement group. It publishes no limits, only which groups are infeasible."""
    deadline, pending_since = time.monotonic() + seconds, None
    while time.monotonic() < deadline:
        if group.wait(1):
            return True
        status = GetClusterStatusReply.FromString(_gcs().get_cluster_status(timeout_s=_REQUEST_SECONDS))
        cluster, autoscaler = status.cluster_resource_state, status.autoscaling_state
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
