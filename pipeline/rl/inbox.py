"""What passes between the trainers and a rollout worker: the assignment, its jobs, their weights and results."""

import threading
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from pipeline.config.rollouts import RolloutConfig
from pipeline.data.rows import PromptCompletion
from pipeline.generation.generator import DecodeCounts
from pipeline.rl.shares import EpisodeRequest, ScoredShare, Share
from pipeline.rl.weights import ReceivedWeights, TensorTypes
from pipeline.training.context import StageContext
from pipeline.training.setup import Setup


@dataclass(frozen=True)
class Assignment:
    """All that a worker needs of a stage."""

    id: int  # Of one attempt at the stage. A later one has a higher id.
    context: StageContext[RolloutConfig]
    setup: Setup  # The trainers'.
    trainers: int
    tensor_types: TensorTypes  # Of a version.
    reward_micro_batch: int


@dataclass
class Usage:
    """How a worker has spent its time since its last result."""

    counts: DecodeCounts = field(default_factory=DecodeCounts)
    idle_seconds: float = 0.0  # With no job, or without a job's weights.
    tool_seconds: float = 0.0  # With every episode waiting for a tool.


@dataclass(frozen=True)
class ShareResult:
    episodes: ScoredShare
    usage: Usage
    last_failures: list[str | None]  # Each reward's, if it is a judge. They explain unscored episodes.
    fallbacks: dict[str, str]  # The fast paths that the worker has turned off, each with the reason.


@dataclass(eq=False)
class EpisodeJob:
    request: EpisodeRequest
    indices: Sequence[int]
    share: Share | None = None  # Once it has started.
    future: Future[Any] = field(default_factory=Future)


@dataclass(eq=False)
class ProbeJob:
    index: int
    samples: Sequence[PromptCompletion]
    future: Future[Any] = field(default_factory=Future)


WorkerJob = EpisodeJob | ProbeJob


class Inbox:
    """An assignment's unfinished jobs and their weights, which the threads share under `changed`."""

    def __init__(self, assignment: Assignment) -> None:
        self.assignment = assignment
        self.changed = threading.Condition()
        self.jobs: list[WorkerJob] = []
        self.versions: dict[int, ReceivedWeights] = {}
        self.error: Exception | None = None  # Once it is set, every job ends with it.

    def run(self, job: WorkerJob) -> Any:
        with self.changed:
            if self.error:
                raise self.error
            if isinstance(job, EpisodeJob) and job.request.version not in self.versions:
                self._make_room_for(job.request.version)
            self.jobs.append(job)
            self.changed.notify_all()
        return job.future.result()

    def missing_from(self, rank: int) -> list[int]:
        return [version for version, weights in self.versions.items() if rank not in weights.checksums]

    def runnable(self) -> list[WorkerJob]:
        complete = {version for version, weights in self.versions.items() if self._is_complete(weights)}
        return [job for job in self.jobs if isinstance(job, ProbeJob) or job.request.version in complete]

    def finish(self, job: WorkerJob, result: Any) -> None:
        with self.changed:
            if self.error:
                return
            self.jobs.remove(job)
        job.future.set_result(result)

    def end(self, error: Exception) -> None:
        with self.changed:
            self.error = self.error or error
            for job in self.jobs:
                job.future.set_exception(self.error)
            self.jobs = []
            self.versions = {}
            self.changed.notify_all()

    def _make_room_for(self, version: int) -> None:
        """A version outlasts its jobs until another comes, as its tied groups may be sampled again."""
        needed = {job.request.version for job in self.jobs if isinstance(job, EpisodeJob)}
        self.versions = {number: self.versions[number] for number in needed}
        self.versions[version] = ReceivedWeights(self.assignment.tensor_types)

    def _is_complete(self, weights: ReceivedWeights) -> bool:
        return len(weights.checksums) == self.assignment.trainers
