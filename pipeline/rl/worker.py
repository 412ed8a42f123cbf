"""A rollout worker: a process outside the trainers' group, with the policy, the environments and the rewards.

One thread runs `serve`, and alone touches the device. The trainers' calls come on others. The worker keeps nothing
that cannot be sent again: it is given jobs, and asks each trainer rank for its shard of the versions that they need.
So a replacement is brought up to date in the same way as the first worker.
"""

import gc
import threading
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NoReturn

import torch

from pipeline.config.rollouts import RLConfig
from pipeline.core import activity, fallbacks
from pipeline.core.devices import is_out_of_memory, set_determinism
from pipeline.core.distributed import ProcessGroup
from pipeline.core.errors import BatonError, explain_os_errors
from pipeline.data.default_templates import CONTINUATION_TEMPLATE
from pipeline.data.rows import PromptCompletion
from pipeline.episodes.toolbox import Toolbox
from pipeline.generation.local import local_generator
from pipeline.rewards.weighted import WeightedRewards
from pipeline.rl.inbox import Assignment, EpisodeJob, Inbox, ProbeJob, ShareResult, Usage, WorkerJob
from pipeline.rl.shares import EpisodeRequest, Scorer, Share, episode_runner, has_ended, load_invariant
from pipeline.rl.weights import Checksum, Piece, device_for_copies
from pipeline.training.source import starting_model

_POLL_SECONDS = 1.0
_TOOL_POLL_SECONDS = 0.02  # How long a new job may go unseen while every episode waits for a tool.
_NO_VERSION = -(2**62)


class RolloutWorker:
    """What the trainers call. Each method but `open` takes the id of an assignment that has been opened."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._inboxes: dict[int, Inbox] = {}
        self._opened = threading.Condition()

    def serve(self) -> NoReturn:
        while True:
            activity.tick()
            with self._opened:
                inbox = self._opened.wait_for(self._current_inbox, _POLL_SECONDS)
            if inbox:
                self._serve(inbox)
                gc.collect()  # The next stage's models need the memory.

    def open(self, assignment: Assignment) -> None:
        """Begin on a stage, and end all but the latest. A replacement may hear of an earlier one last."""
        with self._opened:
            self._inboxes.setdefault(assignment.id, Inbox(assignment))
            for id in sorted(self._inboxes)[:-1]:
                self.close(id)
            self._opened.notify_all()

    def sample(self, id: int, request: EpisodeRequest, indices: Sequence[int]) -> ShareResult:
        """Run and score a share of a request."""
        return self._inboxes[id].run(EpisodeJob(request, indices))

    def probe(self, id: int, index: int, samples: Sequence[PromptCompletion]) -> list[float]:
        return self._inboxes[id].run(ProbeJob(index, samples))

    def wanted_version(self, id: int, rank: int) -> int | None:
        """Wait a moment for a version that lacks this trainer's shard, and return the oldest."""
        inbox = self._inboxes[id]
        with inbox.changed:
            return min(inbox.changed.wait_for(lambda: inbox.missing_from(rank), _POLL_SECONDS), default=None)

    def receive(self, id: int, version: int, bucket: Sequence[Piece]) -> None:
        weights = self._inboxes[id].versions.get(version)
        if weights:
            weights.write(bucket)

    def end_shard(self, id: int, version: int, rank: int, checksums: Sequence[Checksum]) -> None:
        inbox = self._inboxes[id]
        with inbox.changed:
            if version in inbox.versions:
                inbox.versions[version].checksums[rank] = checksums
            inbox.changed.notify_all()

    def close(self, id: int) -> None:
        self._inboxes[id].end(BatonError("The stage has ended."))

    def _current_inbox(self) -> Inbox | None:
        return next((inbox for inbox in self._inboxes.values() if not inbox.error), None)

    def _serve(self, inbox: Inbox) -> None:
        try:
            with explain_os_errors():
                with activity.phase("loading"):
                    loop = _SamplingLoop(inbox, self._device)
                with activity.phase("generating"):
                    loop.run()
        except Exception as error:
            if is_out_of_memory(error):  # The trainers would take it for their own, and shrink their micro-batches.
                error = BatonError(
                    "A rollout worker ran out of memory. It needs room for the whole policy and the reward models. "
                    "Lower `max_length` or `resources.micro_batch`, or use a larger GPU."
                )
            inbox.end(error)


class _SamplingLoop:
    """An assignment's models, and the loop that runs its jobs on them."""

    def __init__(self, inbox: Inbox, device: torch.device) -> None:
        assignment = inbox.assignment
        setup = assignment.setup
        self._inbox = inbox
        self._pg = ProcessGroup(device=device)
        context = replace(assignment.context, pg=self._pg)
        config = context.config
        torch.set_num_threads(setup.threads)  # On a CPU, their number changes the rounding.
        set_determinism(context.resources.deterministic)

        start = starting_model(context, "chat", CONTINUATION_TEMPLATE)
        load = partial(load_invariant, dtype=setup.dtype, device=device)
        self._model = load(replace(start, lora=config.adapter, seed=context.seed)).model
        self._generator = local_generator(self._model, start.stop_ids, compiled=setup.compile, batch_invariant=True)
        self._generator.load_weights([], _NO_VERSION)
        toolbox = Toolbox.load(config, context.inputs)
        self._runner = episode_runner(config, start, toolbox, self._generator, self._load_version)
        rewards = None
        if isinstance(config, RLConfig):
            rewards = WeightedRewards.load(config, context.inputs, setup.dtype, device, load, toolbox)
        self._scorer = Scorer(rewards, assignment.reward_micro_batch, batch_invariant=True)
        self._usage = Usage(self._generator.counts)

    def run(self) -> None:
        inbox = self._inbox
        try:
            while not inbox.error:
                began = time.monotonic()
                with inbox.changed:
                    jobs = inbox.runnable()
                    if not jobs:
                        inbox.changed.wait(_POLL_SECONDS)
                        activity.tick()
                        self._usage.idle_seconds += time.monotonic() - began
                        continue
                for job in jobs:
                    self._advance_job(job)
                self._advance_episodes()
        finally:
            self._runner.release()

    def _advance_job(self, job: WorkerJob) -> None:
        if isinstance(job, ProbeJob):
            self._inbox.finish(job, self._scorer.probe(job.index, job.samples, self._pg))
        elif job.share is None:
            job.share = job.request.share(job.indices)
            self._runner.start(list(job.share.values()))
        elif has_ended(job.share):
            self._inbox.finish(job, self._result(job.request, job.share))

    def _advance_episodes(self) -> None:
        began = time.monotonic()
        waits_for_tools = not self._generator.is_busy
        self._runner.advance(_TOOL_POLL_SECONDS)
        if waits_for_tools:
            self._usage.tool_seconds += time.monotonic() - began

    def _result(self, request: EpisodeRequest, share: Share) -> ShareResult:
        self._runner.finish(list(share.values()))
        episodes = self._scorer.score(request, share, self._pg)
        last_failures = [getattr(function, "last_failure", None) for function in self._scorer.functions]
        result = ShareResult(episodes, self._usage, last_failures, fallbacks.faults())
        self._usage = Usage()
        self._generator.counts = self._usage.counts
        return result

    def _load_version(self, version: int) -> None:
        """The first time, prove that the model then has the trainers' weights."""
        weights = self._inbox.versions[version]
        self._generator.load_weights(weights.tensors.items(), version)
        if weights.is_verified:
            return
        mismatches = weights.mismatches(self._model.hf_model.state_dict())
        if mismatches:
            raise BatonError(
                f"A rollout worker's `{mismatches[0]}` is not the trainers', by its checksum, so nothing was sampled "
                "from it. Check that every node has the same model files, and run the same command to resume."
            )
        weights.is_verified = True
        self._generator.release()  # The next KV cache is sized beside the copy.
        device = device_for_copies(weights.tensors, self._inbox.assignment.context.config.lag, self._pg.device)
        weights.tensors = {name: tensor.to(device) for name, tensor in weights.tensors.items()}
