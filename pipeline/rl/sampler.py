"""The sampler: where a rollout source's episodes are run. remote.py and vllm_sampler.py have the other two."""

import time
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from typing import Any

from pipeline.config.rollouts import RolloutConfig
from pipeline.core.rng import RngKey
from pipeline.core.timing import timed
from pipeline.data.rows import PromptCompletion
from pipeline.episodes.toolbox import Toolbox
from pipeline.generation.generator import DecodeCounts
from pipeline.generation.in_process import InProcessGenerator
from pipeline.models.model import Model
from pipeline.models.spec import ModelSpec
from pipeline.rl.metrics import decode_metrics
from pipeline.rl.rollout import ScoredEpisode
from pipeline.rl.shares import EpisodeRequest, Scorer, Share, episode_runner, has_ended, join_shares
from pipeline.rl.weights import Weights, changing_tensors, device_for_copies
from pipeline.store.manifest import Metrics
from pipeline.training.engine import Engine

Finished = dict[RngKey, list[ScoredEpisode]]  # By their requests' keys.

# While tools answer this fast, the trainers go on sampling ahead. That spares them a copy of the weights.
_FAST_TOOL_SECONDS = 0.02


class Sampler(ABC):
    """Runs requests for episodes, of several versions at once. Every rank makes the same calls, and gets them all.

    The calls between a `publish` and a `pause` are a phase of sampling. The policy is trained only outside one.
    """

    @abstractmethod
    def publish(self, version: int) -> None:
        """Give the policy's present weights this number, by which requests may ask for them."""

    @abstractmethod
    def start(self, request: EpisodeRequest) -> None: ...

    @abstractmethod
    def collect(self, awaited: RngKey | None, seconds: float) -> Finished:
        """Return the requests that have finished, once each. Wait up to `seconds` for the `awaited` one, if any."""

    @abstractmethod
    def pause(self, versions: Collection[int]) -> None:
        """Keep only these versions. It follows a `collect` that awaited nothing and returned nothing."""

    @abstractmethod
    def probe(self, index: int, samples: Sequence[PromptCompletion]) -> list[float]:
        """`Scorer.probe`, where the reward models are."""

    @abstractmethod
    def metrics(self) -> Metrics:
        """Of the sampling that a step has seen."""

    @abstractmethod
    def close(self) -> None:
        """Abandon what is in flight. This is no collective."""

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:  # noqa: B027
        """The inverse of `state_dict`."""


class TrainerSampler(Sampler):
    """Each trainer runs its share of a request on the policy itself or, under ZeRO 3, on a replica of it.

    A version is copied only if its episodes outlast its phase. Their later turns have it swapped into the model.
    """

    def __init__(
        self,
        config: RolloutConfig,
        start: ModelSpec,
        toolbox: Toolbox,
        scorer: Scorer,
        engine: Engine,
        model: Model,
        generator: InProcessGenerator,
    ) -> None:
        self._lag = config.lag
        self._scorer = scorer
        self._engine = engine
        self._model = model
        self._generator = generator
        self._runner = episode_runner(config, start, toolbox, generator, self._load_version)
        self._open: dict[RngKey, tuple[EpisodeRequest, Share]] = {}
        self._published = 0
        self._copies: dict[int, Weights] = {}

    def publish(self, version: int) -> None:
        self._engine.unsharded()  # Under ZeRO 3, this refreshes the replica.
        self._generator.load_weights([], version)
        self._generator.counts = DecodeCounts()
        self._published = version

    @timed("generation")
    def start(self, request: EpisodeRequest) -> None:
        share = request.share(self._scorer.deal(request, self._engine.pg))
        self._open[request.key] = request, share
        self._runner.start(list(share.values()))

    def collect(self, awaited: RngKey | None, seconds: float) -> Finished:
        if not self._open:
            return {}
        pg = self._engine.pg
        self._run(self._open[awaited][1] if awaited else {}, seconds)
        ended_by_rank = pg.all_gather({key for key, (_, share) in self._open.items() if has_ended(share)})
        finished = {}
        for key in list(self._open):
            if all(key in ended for ended in ended_by_rank):
                request, share = self._open.pop(key)
                self._runner.finish(list(share.values()))
                finished[key] = join_shares(pg.all_gather(self._scorer.score(request, share, pg)))
        return finished

    def pause(self, versions: Collection[int]) -> None:
        generator = self._generator
        if self._published in versions:
            self._copy_published()
        if generator.version != self._published:
            self._load_version(self._published)
        self._copies = {version: self._copies[version] for version in versions}
        generator.release()
        # A checkpoint has only one rank's state, so all go on with the smallest cache.
        limits = [limit for limit in self._engine.pg.all_gather(generator.max_kv_bytes) if limit is not None]
        generator.max_kv_bytes = min(limits, default=None)

    def probe(self, index: int, samples: Sequence[PromptCompletion]) -> list[float]:
        return self._scorer.probe(index, samples, self._engine.pg)

    def metrics(self) -> Metrics:
        return decode_metrics(self._engine.pg.all_gather(self._generator.counts))

    def close(self) -> None:
        self._runner.release()
        self._copies.clear()

    def state_dict(self) -> dict[str, Any]:
        max_kv_bytes = self._generator.max_kv_bytes
        return {} if max_kv_bytes is None else {"max_kv_bytes": max_kv_bytes}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._generator.max_kv_bytes = state.get("max_kv_bytes")

    @timed("generation")
    def _run(self, awaited: Share, seconds: float) -> None:
        """Run until that share has ended, and every other episode has too or waits for a slow tool."""
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            has_advanced = self._runner.advance(_FAST_TOOL_SECONDS)
            if not has_advanced and has_ended(awaited):
                return

    def _load_version(self, version: int) -> None:
        self._copy_published()
        self._generator.load_weights(self._copies[version].items(), version)

    def _copy_published(self) -> None:
        if self._published in self._copies:
            return
        state = self._model.hf_model.state_dict()
        weights = {name: state[name] for name in changing_tensors(self._engine)}
        device = device_for_copies(weights, self._lag, self._model.device)
        self._copies[self._published] = {name: tensor.to(device, copy=True) for name, tensor in weights.items()}
