"""Sampling on a vLLM server. Each trainer runs its share of the episodes, and rank 0 updates the server.

A server holds one version, so requests run one after another, and an update waits for those of the version before.
They run on a thread, which goes on while the policy trains: that is what `lag` gains.
"""

import math
import shutil
import tempfile
import uuid
from collections import deque
from collections.abc import Collection, Sequence
from concurrent import futures
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from pipeline.config.rollouts import RolloutConfig
from pipeline.core.background import in_background
from pipeline.core.errors import UsageError
from pipeline.core.rng import RngKey, seed_of
from pipeline.core.timing import timed
from pipeline.data.rows import PromptCompletion
from pipeline.episodes.toolbox import Toolbox
from pipeline.generation.vllm import VLLMGenerator
from pipeline.generation.vllm_server import PREFIX, VLLMServer, WeightFiles
from pipeline.models import lora
from pipeline.models.spec import ModelSpec
from pipeline.rl.sampler import Finished, Sampler
from pipeline.rl.shares import EpisodeRequest, Scorer, Share, episode_runner, join_shares
from pipeline.store.folders import model_files
from pipeline.store.manifest import Metrics
from pipeline.training import guard, state
from pipeline.training.context import StageContext
from pipeline.training.engine import Engine
from pipeline.training.learner import Learner


class _Running(NamedTuple):
    request: EpisodeRequest
    share: Share
    future: futures.Future[None]


class VLLMSampler(Sampler):
    """Weights go to the server as a checkpoint's do to the store: each rank gathers and writes a file at a time."""

    def __init__(
        self, context: StageContext[RolloutConfig], start: ModelSpec, toolbox: Toolbox, scorer: Scorer, policy: Learner
    ) -> None:
        config = context.config
        assert config.generator
        self._pg = context.pg
        self._scorer = scorer
        self._policy = policy
        self._published = 0
        self._served: int | None = None
        self._queued: list[EpisodeRequest] = []  # Of the published version, until the server has that.
        self._running: deque[_Running] = deque()

        # The folder's name lasts from one attempt to the next, which thus clears what a kill has left.
        name = f"{PREFIX}{seed_of((context.fingerprint, config.generator.vllm)):x}"
        self._folder = Path(config.generator.folder or self._pg.broadcast(tempfile.gettempdir)) / name
        self._base = self._folder / "base"
        run = self._pg.broadcast(lambda: PREFIX + uuid.uuid4().hex)
        server = VLLMServer(config.generator, config.row_length(start.context), run)
        self._generator = VLLMGenerator(server, start.stop_ids)
        self._runner = episode_runner(config, start, toolbox, self._generator)

    def publish(self, version: int) -> None:
        self._published = version

    def start(self, request: EpisodeRequest) -> None:
        if request.version != self._served:
            assert request.version == self._published
            self._queued.append(request)
            return
        share = request.share(self._scorer.deal(request, self._pg))
        previous = self._running[-1].future if self._running else None
        self._running.append(_Running(request, share, in_background(partial(self._run, share, previous))))

    def collect(self, awaited: RngKey | None, seconds: float) -> Finished:
        """A phase does not end while a request is queued, since its weights are about to change."""
        if self._queued and not self._running:
            self._serve_published()
        if awaited is None and not self._queued:
            return {}
        request, share, future = self._running[0]
        with timed("generation"):
            has_ended = bool(futures.wait([future], None if seconds == math.inf else seconds).done)
        if has_ended:
            future.result()
        if not all(self._pg.all_gather(has_ended)):
            return {}
        self._running.popleft()
        return {request.key: join_shares(self._pg.all_gather(self._scorer.score(request, share, self._pg)))}

    def pause(self, versions: Collection[int]) -> None:
        """The server goes on with the one version that is still needed."""

    def probe(self, index: int, samples: Sequence[PromptCompletion]) -> list[float]:
        return self._scorer.probe(index, samples, self._pg)

    def metrics(self) -> Metrics:
        return {}

    def close(self) -> None:
        self._generator.close()
        if self._pg.is_main:
            shutil.rmtree(self._folder, ignore_errors=True)

    def _run(self, share: Share, previous: futures.Future[None] | None) -> None:
        if previous:
            previous.result()
        self._runner.run(list(share.values()))

    def _serve_published(self) -> None:
        pg = self._pg
        generator = self._generator
        if self._served is None:
            generator.by_adapter = pg.broadcast(self._prepare)
            self._check_folder_is_shared()
        version = self._published
        weights = self._write(version)
        pg.all_gather(None)  # Every rank's files are complete.
        pg.broadcast(partial(generator.update, weights))
        generator.load_weights([], version)
        if pg.is_main and self._served is not None:
            shutil.rmtree(self._folder / generator.label(self._served))
        self._served = version
        for request in self._queued:
            self.start(request)
        self._queued.clear()

    def _prepare(self) -> bool:
        """Make the folder, and return whether only an adapter will move. Its base is then copied there, once."""
        max_rank = self._generator.inspect().max_adapter_rank
        shutil.rmtree(self._folder, ignore_errors=True)
        self._base.mkdir(parents=True)
        spec = self._policy.engine.spec
        if not (spec.lora and spec.lora.rank <= max_rank and _is_plain_adapter(self._policy.engine)):
            return False
        for path in model_files(spec.weights_folder):
            if path.parent == spec.weights_folder:
                shutil.copyfile(path, self._base / path.name)
        return True

    def _check_folder_is_shared(self) -> None:
        if not all(self._pg.all_gather(self._base.is_dir())):
            raise UsageError(
                f"Not every trainer can see {self._folder.parent}, through which the weights go to the vLLM server. "
                "Set `generator.folder` to a folder that the trainers and the server share."
            )

    def _write(self, version: int) -> WeightFiles:
        policy = self._policy
        engine = policy.engine
        label = self._generator.label(version)
        folder = self._folder / label
        by_adapter = self._generator.by_adapter
        files = state.weight_files(engine, folder, loadable=not by_adapter)
        state.check_finite(files, self._pg)
        rounded = [replace(file, convert=partial(_rounded, file, engine.setup.dtype)) for file in files]
        state.write_files(rounded, self._pg.on_host("generator"))

        [probe] = guard.probe_sequences(engine.spec)
        [logprobs] = policy.score(lambda batch: policy(batch, 1.0), [probe], compiled=False)
        model, adapter = (self._base, folder / lora.FOLDER) if by_adapter else (folder, None)
        is_fp32 = engine.setup.dtype == torch.float32
        return WeightFiles(label, model, adapter, probe.ids.tolist(), logprobs.tolist(), is_fp32)


def _is_plain_adapter(engine: Engine) -> bool:
    """Whether the policy is its source's files plus factors for linear layers. Any other goes to the server merged."""
    model = engine.model.hf_model
    trained = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
    return all(map(lora.is_factor, trained)) and not lora.expert_wrappers(model) and bool(engine.spec.stored)


def _rounded(file: state.StateFile, dtype: torch.dtype, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Only matrices are rounded to the policy's precision, as some models keep a router's bias or a norm in fp32."""
    return {
        name: tensor.to(dtype) if tensor.ndim > 1 and tensor.is_floating_point() else tensor
        for name, tensor in file.convert(tensors).items()
    }
