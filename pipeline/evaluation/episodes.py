"""Running episodes on a model under evaluation, and what every generative evaluation reports of them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from pipeline.config.tools import ENVIRONMENT_REWARD, EPISODE_METRICS
from pipeline.core.errors import UsageError
from pipeline.data.rows import Prompt, Question
from pipeline.data.stats import Dropped
from pipeline.episodes.runner import Episode, EpisodeRunner
from pipeline.episodes.toolbox import Toolbox
from pipeline.episodes.trajectory import Trajectory
from pipeline.evaluation.context import EvalContext, EvalModel
from pipeline.generation.generator import Generator, Request
from pipeline.generation.sampling import SamplingParams
from pipeline.generation.text import EncodedPrompt, encode_chat
from pipeline.models.spec import ModelSpec
from pipeline.store.manifest import Metrics


def encode_eval_prompt(spec: ModelSpec, row: Prompt | Question, max_new_tokens: int) -> EncodedPrompt:
    """Encode a prompt, or drop it if it leaves fewer than min(max_new_tokens, context // 2) tokens to generate."""
    try:
        prompt = encode_chat(spec, row.prompt, args=row.template_args)
    except UsageError as error:
        raise Dropped(str(error)) from None
    max_length = spec.context - min(max_new_tokens, spec.context // 2)
    if len(prompt.ids) > max_length:
        raise Dropped(f"the prompt is longer than {max_length} tokens")
    if spec.product != "base":
        spec.chat.template.check_rendered(row.prompt, row.template_args)
    return prompt


def episodes_of(
    rows: Sequence[Prompt | Question],
    prompts: Sequence[EncodedPrompt],
    rng_stream: str = "replies",
    noise_keys: Sequence[int] | None = None,
) -> list[Episode]:
    """Make an episode for each prompt. All models get the same noise, by default keyed by row."""
    keys = noise_keys or range(len(prompts))
    return [Episode(row, prompt, (rng_stream, key)) for row, prompt, key in zip(rows, prompts, keys, strict=True)]


def run_episodes(
    model: EvalModel,
    toolbox: Toolbox,
    episodes: Sequence[Episode],
    temperature: float,
    max_new_tokens: int,
    keep_environments: bool = False,
) -> list[Trajectory]:
    """Run the episodes, sharded over the ranks, and give every rank all the trajectories.

    With `keep_environments`, each episode keeps its environment's instance, on the rank that ran it.
    """
    spec = model.spec
    sampling = SamplingParams(temperature)

    def run(generator: Generator, chunk: Sequence[Episode]) -> list[Trajectory]:
        trajectories = EpisodeRunner(generator, spec, toolbox, sampling, max_new_tokens, spec.context).run(chunk)
        if not keep_environments:
            for episode in chunk:
                episode.environment = None
        return trajectories

    first_turns = [
        Request(episode.prompt.ids, episode.key, sampling, min(max_new_tokens, spec.context - len(episode.prompt.ids)))
        for episode in episodes
    ]
    if toolbox.environments:  # Rows with one prompt get different ones from `reset`, so they need not share a chunk.
        first_turns = [
            replace(request, prompt=(id(episode.row),)) for request, episode in zip(first_turns, episodes, strict=True)
        ]
    trajectories = model.map_generating(run, episodes, first_turns, batch_invariant=not toolbox.is_empty)
    if trajectories and not any(trajectory.turns for trajectory in trajectories):
        raise UsageError(
            f"The text from `{toolbox.environment_name}.reset` fills all {spec.context} tokens of the model's "
            "context, in every episode. Shorten it."
        )
    for episode, trajectory in zip(episodes, trajectories, strict=True):
        episode.trajectory = trajectory
        episode.has_tools = not toolbox.is_empty
    return trajectories


def tool_metrics(
    context: EvalContext, toolbox: Toolbox, trajectories: Sequence[Trajectory], samples: int = 1
) -> Metrics:
    """Measure the turns, calls, errors, endings and `get_reward()` of each example's `samples` episodes."""
    if toolbox.is_empty:
        return {}

    def by_example(values: Sequence[float]) -> list[float]:
        return [sum(values[start : start + samples]) for start in range(0, len(values), samples)]

    counts = [trajectory.counts() for trajectory in trajectories]
    metrics: Metrics = {}
    for name in EPISODE_METRICS:
        metrics |= context.mean(name, by_example([episode[name] for episode in counts]), samples)
    if toolbox.has_reward:
        rewards = [trajectory.environment_reward for trajectory in trajectories]
        totals = by_example([reward or 0.0 for reward in rewards])
        metrics |= context.mean(ENVIRONMENT_REWARD, totals, by_example([reward is not None for reward in rewards]))
    return metrics


def sample_record(toolbox: Toolbox, trajectory: Trajectory) -> dict[str, Any]:
    """The start of an episode's line in `baton eval --output`."""
    record = {"prompt": trajectory.messages[: trajectory.prompt_messages], "completion": trajectory.text}
    return record if toolbox.is_empty else record | {"messages": trajectory.messages, "ending": trajectory.ending}
