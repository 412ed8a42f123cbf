"""The trainers' side of sampling on rollout workers.

Rank 0 has a thread for each share of a request in flight, and every rank has one for each worker, which sends the
shards that it asks for. No thread takes part in a collective. When a worker is lost, they start again on its
replacement, and training goes on meanwhile.
"""

import threading
import time
from collections.abc import Callable, Collection, Sequence
from concurrent import futures
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from pipeline.config.rollouts import RolloutConfig
from pipeline.core import activity, fallbacks
from pipeline.core.background import in_background
from pipeline.core.distributed import ProcessGroup
from pipeline.core.rng import RngKey
from pipeline.core.timing import timed
from pipeline.data.rows import PromptCompletion
from pipeline.rl.inbox import Assignment, ShareResult, Usage
from pipeline.rl.metrics import decode_metrics
from pipeline.rl.sampler import Finished, Sampler
from pipeline.rl.shares import EpisodeRequest, Scorer, join_shares
from pipeline.rl.weights import WeightShard, changing_tensors
from pipeline.store.manifest import Metrics
from pipeline.training.context import StageContext
from pipeline.training.engine import Engine
from pipeline.training.rollout_workers import RolloutWorkers, WorkerHandle, WorkerLost

_POLL_SECONDS = 1.0


class RemoteSampler(Sampler):
    """Deals each request out to the rollout workers. A worker's watchdog, not the trainers', sees whether it hangs."""

    def __init__(
        self, context: StageContext[RolloutConfig], workers: RolloutWorkers, scorer: Scorer, engine: Engine
    ) -> None:
        self._workers = workers
        self._scorer = scorer
        self._engine = engine
        self._pg = context.pg
        self._assignment = Assignment(
            id=self._pg.broadcast(time.monotonic_ns),
            context=replace(context, pg=ProcessGroup(), checkpoint=None, rollout_workers=None),
            setup=engine.setup,
            trainers=self._pg.size,
            tensor_types=changing_tensors(engine),
            reward_micro_batch=scorer.micro_batch,
        )
        self._shards: dict[int, WeightShard] = {}  # By version.
        self._published = threading.Condition()
        self._open: dict[RngKey, list[futures.Future[ShareResult]]] = {}  # Only rank 0 has any shares.
        self._usages: list[Usage] = []
        self._waited_seconds = 0.0
        self._is_closed = False
        self._senders = [
            in_background(partial(self._on_worker, index, self._send_shards)) for index in range(workers.size)
        ]

    @timed("communication")
    def publish(self, version: int) -> None:
        self._waited_seconds = 0.0
        shard = WeightShard.of(self._engine)
        with self._published:
            self._shards[version] = shard
            self._published.notify_all()

    def start(self, request: EpisodeRequest) -> None:
        self._open[request.key] = []
        if not self._pg.is_main:
            return
        for index in range(self._workers.size):
            indices = self._scorer.deal(request, ProcessGroup(index, self._workers.size))
            if indices:
                self._open[request.key].append(self._run_job(index, "sample", request, indices))

    @timed("generation")
    def collect(self, awaited: RngKey | None, seconds: float) -> Finished:
        if not self._open:
            return {}
        began = time.monotonic()
        timeout = min(seconds, _POLL_SECONDS) if awaited else 0
        results = self._pg.broadcast(partial(self._results, timeout))
        self._waited_seconds += time.monotonic() - began
        activity.tick()
        for sender in self._senders:
            if sender.done():
                sender.result()
        for key, shares in results.items():
            del self._open[key]
            for share in shares:
                self._record(share)
        return {key: join_shares(share.episodes for share in shares) for key, shares in results.items()}

    def pause(self, versions: Collection[int]) -> None:
        with self._published:
            self._shards = {version: self._shards[version] for version in versions}

    def probe(self, index: int, samples: Sequence[PromptCompletion]) -> list[float]:
        return self._pg.broadcast(lambda: self._run_job(0, "probe", index, samples).result())

    def metrics(self) -> Metrics:
        usages = self._usages
        self._usages = []
        return decode_metrics([usage.counts for usage in usages]) | {
            "trainer_wait_seconds": self._waited_seconds,
            "rollout_wait_seconds": sum(usage.idle_seconds for usage in usages) / self._workers.size,
            "tool_wait_seconds": sum(usage.tool_seconds for usage in usages) / self._workers.size,
        }

    def close(self) -> None:
        self._is_closed = True
        self._shards = {}

    def _results(self, seconds: float) -> dict[RngKey, list[ShareResult]]:
        """Wait for some request to finish, and return all that have. A share's error is raised at once."""
        if not any(all(share.done() for share in shares) for shares in self._open.values()):
            running = [share for shares in self._open.values() for share in shares if not share.done()]
            futures.wait(running, seconds, return_when=futures.FIRST_COMPLETED)
        results = {}
        for key, shares in self._open.items():
            done = [share.result() for share in shares if share.done()]
            if len(done) == len(shares):
                results[key] = done
        return results

    def _record(self, share: ShareResult) -> None:
        self._usages.append(share.usage)
        for fast_path, fault in share.fallbacks.items():
            fallbacks.record(fast_path, fault)
        # The trainers' own judges are never called, but are asked why episodes went unscored.
        for function, failure in zip(self._scorer.functions, share.last_failures, strict=True):
            if failure and hasattr(function, "last_failure"):
                function.last_failure = failure

    def _on_worker(self, index: int, use: Callable[[WorkerHandle], Any]) -> Any:
        """Use a worker, and start again on each replacement. The launcher ends a stage that loses too many."""
        worker = None
        while not self._is_closed:
            worker = self._workers.connect(index, lost=worker)
            with suppress(WorkerLost):
                worker.call("open", self._assignment)
                return use(worker)
        return None

    def _run_job(self, index: int, method: str, *arguments: Any) -> futures.Future[Any]:
        def run(worker: WorkerHandle) -> Any:
            return worker.call(method, self._assignment.id, *arguments)

        return in_background(partial(self._on_worker, index, run))

    def _send_shards(self, worker: WorkerHandle) -> None:
        while not self._is_closed:
            self._send_wanted_shard(worker)
        if self._pg.is_main:  # Were it a rank that has failed, rank 0 would report the stage's end as the cause.
            worker.call("close", self._assignment.id)

    def _send_wanted_shard(self, worker: WorkerHandle) -> None:
        id = self._assignment.id
        version = worker.call("wanted_version", id, self._pg.rank)
        if version is None:
            return
        with self._published:  # Rank 0 may be ahead of this one.
            shard = self._published.wait_for(lambda: self._shards.get(version), _POLL_SECONDS)
        if shard:
            for bucket in shard.buckets():
                worker.call("receive", id, version, bucket)
            worker.call("end_shard", id, version, self._pg.rank, shard.checksums)
