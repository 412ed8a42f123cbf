"""How well a language model predicts text, and the last word of a passage."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from pipeline.config.evaluation import stride_within
from pipeline.data.rows import Choices, Document
from pipeline.data.sequences import TokenSequence
from pipeline.data.stats import Dropped
from pipeline.evaluation.context import EvalContext, EvalModel
from pipeline.evaluation.metrics import perplexity, rate
from pipeline.store.manifest import Metrics


def windows(ids: np.ndarray, window: int, stride: int) -> Iterator[TokenSequence]:
    """Every token but the first is a target once. After the first window, each scores its last `stride`."""
    scored = 0
    for start in range(0, len(ids) - 1, stride):
        yield TokenSequence.for_lm(ids[start : start + window + 1], prompt_length=scored + 1 - start)
        if (scored := start + window) >= len(ids) - 1:
            return


def document_ids(eval_model: EvalModel, text: str) -> np.ndarray:
    chat = eval_model.spec.chat
    return np.array([chat.start_id, *chat.text(text)], dtype=np.int32)


def continuation(eval_model: EvalModel, context: str, rest: str) -> tuple[TokenSequence, bool]:
    """Split where the two meet, as lm-evaluation-harness does. A context that is too long loses its beginning."""
    chat, spaces = eval_model.spec.chat, len(context) - len(context.rstrip())
    context, rest = context.rstrip(), context[len(context) - spaces :] + rest
    before = chat.text(context)
    if not (targets := chat.text(context + rest)[len(before) :] or chat.text(rest)):
        raise Dropped("there is nothing to predict")
    if len(targets) > eval_model.window:
        raise Dropped(f"what is to be predicted is longer than {eval_model.window} tokens")
    ids = [*([chat.start_id] if chat.adds_bos or not before else []), *before, *targets]
    kept = np.array(ids[-eval_model.window - 1 :], dtype=np.int32)
    return TokenSequence.for_lm(kept, prompt_length=len(kept) - len(targets)), len(kept) < len(ids)


def total_logprob(predictions: Sequence[np.ndarray]) -> float:
    return math.fsum(float(each[:, 0].sum(dtype=np.float64)) for each in predictions)


def evaluate_text(context: EvalContext) -> Metrics:
    eval_model = context.eval_model
    stride = stride_within(context["stride"], eval_model.window)

    def encode(document: Document) -> tuple[tuple[np.ndarray, int, int], bool]:
        return (document_ids(eval_model, document.text), len(document.text.encode()), len(document.text.split())), False

    documents, sizes, words = zip(*context.examples(encode), strict=True)
    rows = [row for ids in documents for row in windows(ids, eval_model.window, stride)]
    nats = -total_logprob([each for [each] in eval_model.predictions([[row] for row in rows])])
    return {
        "bits_per_byte": nats / math.log(2) / sum(sizes),
        "perplexity": perplexity(nats, sum(len(row.loss_positions) for row in rows)),
        "word_perplexity": perplexity(nats, sum(words)),
    }


def evaluate_last_word(context: EvalContext) -> Metrics:
    """As in LAMBADA (Paperno et al., 2016). A word is right when each of its tokens is the likeliest."""

    def encode(document: Document) -> tuple[TokenSequence, bool]:
        prefix, _, word = document.text.rstrip().rpartition(" ")
        if not prefix.strip():
            raise Dropped("the text has only one word")
        return continuation(context.eval_model, prefix, f" {word}")

    words = [each for [each] in context.eval_model.predictions([[row] for row in context.examples(encode)])]
    right = [bool(word[:, 1].all()) for word in words]
    return rate("accuracy", right) | {"perplexity": perplexity(-total_logprob(words), len(words))}


def evaluate_choices(context: EvalContext) -> Metrics:
    """`accuracy_norm` divides by each choice's characters, as a longer one is less likely for that alone."""
    cue = context["answer_cue"]

    def encode(item: Choices) -> tuple[tuple[Choices, tuple[TokenSequence, ...]], bool]:
        query = item.query.rstrip()
        query += "" if query.endswith(cue.strip()) else cue
        rows, cut = zip(
            *(continuation(context.eval_model, query, f" {choice}") for choice in item.choices), strict=True
        )
        return (item, rows), any(cut)

    items, groups = zip(*context.examples(encode), strict=True)
    plain, normalised = [], []
    for item, predictions in zip(items, context.eval_model.predictions(groups), strict=True):
        logprobs = np.array([total_logprob([each]) for each in predictions])
        plain.append(logprobs.argmax() == item.gold)
        normalised.append((logprobs / [len(choice) for choice in item.choices]).argmax() == item.gold)
    return rate("accuracy", plain) | rate("accuracy_norm", normalised)
