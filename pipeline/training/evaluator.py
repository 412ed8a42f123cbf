"""Evaluating a model while it trains, and finding its best checkpoint."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from pipeline.config.recipe import StageSpec
from pipeline.evaluation.context import EvalModel
from pipeline.evaluation.evaluate import evaluate
from pipeline.evaluation.gates import best_steps
from pipeline.store.inputs import Input
from pipeline.store.manifest import BEST_STEP, Metrics
from pipeline.training.engine import Engine

_DEFAULT_EVALUATIONS = 10  # In a stage that has `best` and no `evaluate.every`.


@dataclass(frozen=True)
class Evaluator:
    stage: StageSpec
    sources: Mapping[str, Input]

    def due(self, step: int, steps: int, last: bool) -> bool:
        every = self.stage.every
        if self.stage.best:
            return last or step % (every or math.ceil(steps / _DEFAULT_EVALUATIONS)) == 0
        return every is not None and step % every == 0

    def evaluate(self, engine: Engine, history: Sequence[Metrics]) -> Metrics:
        """The last step's metrics, with the evaluations of the weights as they stand and the best step so far."""
        model = EvalModel(engine.spec, engine.pg, engine.setup.dtype, live=engine.unsharded())
        metrics = dict(history[-1])
        for evaluation in self.stage.evaluations:
            if evaluation.task.periodic:
                metrics |= evaluate(evaluation, model, self.sources).metrics
        if self.stage.best:
            metrics[BEST_STEP] = best_steps(self.stage.best, [*_evaluated(history[:-1]), metrics])[0]
        return metrics

    def best_steps(self, history: Sequence[Metrics]) -> list[int]:
        assert self.stage.best
        return best_steps(self.stage.best, _evaluated(history))


def _evaluated(history: Sequence[Metrics]) -> list[Metrics]:
    return [metrics for metrics in history if BEST_STEP in metrics]
