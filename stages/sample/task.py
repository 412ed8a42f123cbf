"""Each prompt's replies, dealt among the models."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from pipeline.data.chat_template import CONTINUATION
from pipeline.data.preferences import SAMPLES, SampledPrompt
from pipeline.data.rows import Prompt
from pipeline.data.sequences import read_examples
from pipeline.data.stats import DataStats
from pipeline.data.writer import InferenceTask
from pipeline.evaluation.context import EvalModel
from pipeline.evaluation.generative import encode_eval_prompt, generate_completions
from pipeline.generation.generator import EncodedPrompt
from pipeline.models.spec import ModelSpec
from pipeline.store.manifest import Summary
from pipeline.training.context import StageContext
from stages.sample.config import SampleConfig


class Sample(InferenceTask):
    file = SAMPLES

    def __init__(self, context: StageContext[SampleConfig]) -> None:
        self._config = config = context.config
        self._seed, self._names = context.seed, list(context.input_names.values())
        specs = [ModelSpec(each.folder(), "chat", template=CONTINUATION) for each in context.inputs.values()]
        self._models = [EvalModel(spec, context.pg, context.inference_dtype) for spec in specs]

        def encode(row: Prompt) -> tuple[tuple[Prompt, list[EncodedPrompt]], bool]:
            return (row, [encode_eval_prompt(spec, row.prompt, config.max_new_tokens) for spec in specs]), False

        self._stats = DataStats()
        self._prompts = read_examples(context.files, "prompts", encode, self._stats, context.pg, config.limit)
        self._stats.check(config.max_bad_rows)
        self.count, self.notice = len(self._prompts), str(self._stats)

    def rows(self, numbers: range) -> list[dict[str, Any]]:
        config, prompts = self._config, self._prompts[numbers.start : numbers.stop]
        authors = [turn % len(self._models) for turn in range(config.replies)]
        said = []
        for author, model in enumerate(self._models):
            cues = [cues[author] for _, cues in prompts for _ in range(authors.count(author))]
            noise = f"sample {self._seed} {numbers.start} {author}"
            said.append(iter(generate_completions(model, cues, config.temperature, config.max_new_tokens, noise)))
        names = [self._names[author] for author in authors]
        items = []
        for row, _ in prompts:
            replies, texts = zip(*(next(said[author]) for author in authors), strict=True)
            items.append(
                SampledPrompt(row.prompt, list(texts), names, row.columns, [each.finished for each in replies])
            )
        return list(map(asdict, items))

    def summary(self, rows: Sequence[dict[str, Any]]) -> Summary:
        replies, distinct = (
            len(rows) * self._config.replies,
            sum(len(SampledPrompt(**row).distinct()) for row in rows),
        )
        metrics = {"prompts": len(rows), "replies": replies, "distinct_share": distinct / replies}
        metrics["eos_share"] = sum(sum(row["finished"]) for row in rows) / replies
        return Summary(metrics, {"account": self._stats.as_json()})
