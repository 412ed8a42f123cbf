"""Finding the stored metrics that an earlier grader measured, so that they are not shown as if they were current."""

import re
from collections.abc import Iterable

from pipeline.grading import GRADER_REVISION
from pipeline.store import Store
from pipeline.store.names import BUILTIN
from pipeline.store.results import EvalResult, stored_results

_JUDGED_METRIC = re.compile(r"prompts\.([\w-]+\.)?(reward|win_rate)(\.low|\.high)?")


def outdated_metrics(store: Store, model_digest: str, input_names: Iterable[str]) -> list[str]:
    """Name those of `stored_metrics` that an earlier grader measured. `input_names` are the model's own inputs."""
    has_builtin_reward = any(name.startswith(BUILTIN) for name in input_names)
    latest = {metric: result for result in stored_results(store.root, model_digest) for metric in result.metrics}
    return [metric for metric, result in latest.items() if _is_outdated(metric, result, has_builtin_reward)]


def _is_outdated(metric: str, result: EvalResult, has_builtin_reward: bool) -> bool:
    if not metric.startswith("answers.") and not _JUDGED_METRIC.fullmatch(metric):
        return False
    if result.provenance:
        revision = result.provenance.versions.get("grader")
        return revision is not None and int(revision) < GRADER_REVISION
    # The first grader's results do not record their judge. By default it was the reward that the model trained on.
    return metric.startswith("answers.") or has_builtin_reward
