"""The rollout source: which episodes a step trains on. The trainer does not know where or when they were sampled.

With a lag of k, step n starts the batch of step n + k, from the weights that it finds. So a batch is a function of the
seed and the step, whatever the timing. The k batches that are ahead are the only queue, and a checkpoint holds them.
"""

import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from collections.abc import Generator as Coroutine
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import partial
from itertools import count
from typing import Any, NamedTuple, Self

from pipeline.core import activity
from pipeline.core.errors import UsageError
from pipeline.core.rng import RngKey
from pipeline.episodes.trajectory import Trajectory
from pipeline.rl.prompts import RolloutPrompt
from pipeline.rl.rollout import Group, ScoredEpisode, is_tied
from pipeline.rl.sampler import Finished, Sampler
from pipeline.rl.shares import EpisodeRequest
from pipeline.training.data_loader import Batches

_MAX_RESAMPLES = 3
_POLL_SECONDS = 1.0


@dataclass(frozen=True)
class EpisodeBatch:
    """One step's episodes, in a group for each prompt. It is plain data, and the same on every rank."""

    groups: list[Group]  # To train on.
    sampled: list[Group]  # Those of the step's own prompts, before any was replaced. The metrics describe these.

    def as_json(self) -> dict[str, Any]:
        record = {"sampled": [list(map(asdict, group)) for group in self.sampled]}
        if self.groups != self.sampled:
            record["groups"] = [list(map(asdict, group)) for group in self.groups]
        return record

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> Self:
        def groups(key: str) -> list[Group]:
            return [list(map(_episode_from_json, group)) for group in record[key]]

        return cls(groups("groups" if "groups" in record else "sampled"), groups("sampled"))


# It yields each request that a batch takes, and is sent the episodes.
_Sampling = Coroutine[EpisodeRequest, list[ScoredEpisode], EpisodeBatch]


class _OpenBatch(NamedTuple):
    sampling: _Sampling
    request: EpisodeRequest


class RolloutSource:
    """Every rank must make the same calls. A version is the number of steps that the weights have been trained for."""

    def __init__(
        self,
        prompts: Batches[RolloutPrompt],
        sampler: Sampler,
        seed: int,
        group_size: int,
        resample_tied: bool,
        lag: int,
    ) -> None:
        self.prompts = prompts
        self.sampler = sampler
        self.seed = seed
        self.ready: dict[int, EpisodeBatch] = {}  # Of later steps.
        self._group_size = group_size
        self._resample_tied = resample_tied
        self._lag = lag
        self._open: dict[int, _OpenBatch] = {}
        self._finished: Finished = {}
        self._version = 0
        self._unnumbered_versions = count(-1, -1)

    @contextmanager
    def sampling(self, version: int | None = None) -> Iterator[None]:
        """A phase of sampling, with the policy's present weights. Outside a step, they get a negative version."""
        self._version = next(self._unnumbered_versions) if version is None else version
        try:
            with activity.phase("generating"):
                self.sampler.publish(self._version)
                yield
                while self._collect(awaited=None):
                    pass
                self.sampler.pause({batch.request.version for batch in self._open.values()})
        except BaseException:
            self.sampler.close()
            raise

    def batch(self, step: int) -> EpisodeBatch:
        """This step's scored episodes. At the start of a run, all the batches within the lag have the same weights."""
        with self.sampling(version=step - 1):
            for ahead in range(step, min(step + self._lag, self.prompts.steps) + 1):
                if ahead not in self._open and ahead not in self.ready:
                    sampling = self._sample_batch(ahead, self._version)
                    self._start(ahead, sampling, next(sampling))
            while step in self._open:
                self._collect(self._open[step].request.key)
        return self.ready.pop(step)

    def sample(self, prompts: Sequence[RolloutPrompt], key: RngKey, group_size: int = 1) -> list[Trajectory]:
        """Within `sampling`, run a group of episodes for each prompt, which are neither scored nor trained on."""
        self.sampler.start(EpisodeRequest(prompts, key, self._version, group_size))
        while key not in self._finished:
            self._collect(key)
        return [episode.trajectory for episode in self._finished.pop(key)]

    def finish_open(self, poll: Callable[[], None]) -> None:
        """Wait until every batch in flight is ready. `poll` is called meanwhile, and may raise to give up."""
        if not self._open:
            return
        with self.sampling():
            while self._open:
                self._collect(self._open[min(self._open)].request.key, _POLL_SECONDS)
                if self._open:
                    poll()

    def dumps(self) -> str:
        assert not self._open
        return json.dumps({step: self.ready[step].as_json() for step in sorted(self.ready)})

    def loads(self, text: str) -> None:
        """Take up a checkpoint's batches. A branch's parent may have had more steps, or ended on a short batch."""
        for key, record in json.loads(text).items():
            step = int(key)
            if step <= self.prompts.steps and len(record["sampled"]) == len(self.prompts.load(step)):
                self.ready[step] = EpisodeBatch.from_json(record)

    def _start(self, step: int, sampling: _Sampling, request: EpisodeRequest) -> None:
        self._open[step] = _OpenBatch(sampling, request)
        self.sampler.start(request)

    def _collect(self, awaited: RngKey | None, seconds: float = math.inf) -> bool:
        """Hand the requests that have finished to their batches, and return whether there were any."""
        finished = self.sampler.collect(awaited, seconds)
        self._finished |= finished
        for step, (sampling, request) in list(self._open.items()):
            if request.key not in finished:
                continue
            try:
                self._start(step, sampling, sampling.send(self._finished.pop(request.key)))
            except StopIteration as end:
                del self._open[step]
                self.ready[step] = end.value
        return bool(finished)

    def _sample_batch(self, step: int, version: int) -> _Sampling:
        request = partial(EpisodeRequest, version=version, group_size=self._group_size, needs_scores=True)
        episodes = yield request(self.prompts.at(step), (self.seed, "rollout", step))
        sampled = self._grouped(episodes)
        groups = sampled
        for attempt in range(1, _MAX_RESAMPLES + 1):
            if not self._needs_more(groups):
                break
            spare_prompts = self.prompts.load(step + attempt * self.prompts.steps)
            more = yield request(spare_prompts, (self.seed, "resample", step, attempt))
            groups = sorted(groups + self._grouped(more), key=self._is_replaceable)[: len(sampled)]
        if all(map(_is_empty, groups)):
            raise UsageError(
                f"At step {step}, the text from the environment's `reset` leaves no room for the model's turn in any "
                "episode. Shorten it, or raise `max_length`."
            )
        return EpisodeBatch(groups, sampled)

    def _grouped(self, episodes: Sequence[ScoredEpisode]) -> list[Group]:
        size = self._group_size
        return [episodes[start : start + size] for start in range(0, len(episodes), size)]

    def _needs_more(self, groups: Sequence[Group]) -> bool:
        """DAPO's dynamic sampling replaces every tied group. Otherwise a step needs just one token to train on."""
        replaceable = map(self._is_replaceable, groups)
        return any(replaceable) if self._resample_tied else all(replaceable)

    def _is_replaceable(self, group: Group) -> bool:
        return _is_empty(group) or (self._resample_tied and is_tied(group))


def _is_empty(group: Group) -> bool:
    return not any(episode.trajectory.length for episode in group)


def _episode_from_json(record: Mapping[str, Any]) -> ScoredEpisode:
    return ScoredEpisode(**{**record, "trajectory": Trajectory.from_json(record["trajectory"])})
