"""Log-likelihood evaluations: perplexity, the chat loss, last-word prediction and multiple choice."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain, islice

import numpy as np

from pipeline.config.evaluation import resolve_stride
from pipeline.data.rows import Choices, Document
from pipeline.data.sequences import TokenSequence, encode_conversation
from pipeline.data.stats import Dropped
from pipeline.evaluation.context import EvalContext, EvalModel
from pipeline.evaluation.metrics import perplexity
from pipeline.store.manifest import Metrics


def windows(ids: np.ndarray, window: int, stride: int) -> Iterator[TokenSequence]:
    """Yield sliding windows in which every token but the first is a target exactly once.

    The first window scores all its targets, and each later one scores its last `stride`.
    """
    scored = 0
    for start in range(0, len(ids) - 1, stride):
        yield TokenSequence.for_lm(ids[start : start + window + 1], prompt_length=scored + 1 - start)
        if (scored := start + window) >= len(ids) - 1:
            return


def document_ids(eval_model: EvalModel, text: str) -> np.ndarray:
    chat = eval_model.spec.chat
    return np.array([chat.start_id, *chat.text(text)], dtype=np.int32)


def continuation(eval_model: EvalModel, context: str, rest: str) -> tuple[TokenSequence, bool]:
    """Build the sequence that scores `rest` given `context`, and report whether it was truncated on the left.

    The boundary between the two is tokenized as in lm-evaluation-harness.
    """
    chat, spaces = eval_model.spec.chat, len(context) - len(context.rstrip())
    context, rest = context.rstrip(), context[len(context) - spaces :] + rest
    context_ids = chat.text(context)
    if not (targets := chat.text(context + rest)[len(context_ids) :] or chat.text(rest)):
        raise Dropped("there is nothing to predict")
    if len(targets) > eval_model.window:
        raise Dropped(f"what is to be predicted is longer than {eval_model.window} tokens")
    ids = [*([chat.start_id] if chat.adds_bos or not context_ids else []), *context_ids, *targets]
    kept = np.array(ids[-eval_model.window - 1 :], dtype=np.int32)
    return TokenSequence.for_lm(kept, prompt_length=len(kept) - len(targets)), len(kept) < len(ids)


def total_logprob(predictions: Sequence[np.ndarray]) -> float:
    return math.fsum(float(scores[:, 0].sum(dtype=np.float64)) for scores in predictions)


def evaluate_text(context: EvalContext) -> Metrics:
    """Measure bits per byte, and perplexity per token and per word."""
    eval_model = context.eval_model
    stride = resolve_stride(context["stride"], eval_model.window)

    def encode(document: Document) -> tuple[tuple[np.ndarray, int, int], bool]:
        return (document_ids(eval_model, document.text), len(document.text.encode()), len(document.text.split())), False

    documents, sizes, words = zip(*context.examples(encode), strict=True)
    nats, tokens = _nats_and_tokens(eval_model, [list(windows(ids, eval_model.window, stride)) for ids in documents])
    return context.mean("bits_per_byte", np.divide(nats, math.log(2)), sizes) | {
        "perplexity": perplexity(math.fsum(nats), sum(tokens)),
        "word_perplexity": perplexity(math.fsum(nats), sum(words)),
    }


def _nats_and_tokens(model: EvalModel, examples: Sequence[Sequence[TokenSequence]]) -> tuple[list[float], list[int]]:
    """Each example's summed cross-entropy, and its number of targets."""
    predictions = chain.from_iterable(model.predictions([[row] for rows in examples for row in rows]))
    nats = [-total_logprob(list(islice(predictions, len(rows)))) for rows in examples]
    return nats, [sum(len(row.loss_positions) for row in rows) for rows in examples]


def evaluate_chat(context: EvalContext) -> Metrics:
    """Measure the SFT loss: the mean cross-entropy of the replies' tokens."""
    eval_model = context.eval_model
    conversations = context.examples(partial(encode_conversation, eval_model.spec.chat, eval_model.spec.context))
    nats, tokens = _nats_and_tokens(eval_model, conversations)
    return context.mean("loss", nats, tokens) | {"perplexity": perplexity(math.fsum(nats), sum(tokens))}


def evaluate_last_word(context: EvalContext) -> Metrics:
    """Measure last-word accuracy as in LAMBADA (Paperno et al., 2016): greedy decoding must give all its tokens."""

    def encode(document: Document) -> tuple[TokenSequence, bool]:
        prefix, _, word = document.text.rstrip().rpartition(" ")
        if not prefix.strip():
            raise Dropped("the text has only one word")
        return continuation(context.eval_model, prefix, f" {word}")

    words = [scores for [scores] in context.eval_model.predictions([[row] for row in context.examples(encode)])]
    correct = [bool(word[:, 1].all()) for word in words]
    return context.rate("accuracy", correct) | {"perplexity": perplexity(-total_logprob(words), len(words))}


def evaluate_choices(context: EvalContext) -> Metrics:
    """Measure multiple-choice accuracy. `accuracy_norm` divides each log-likelihood by the choice's characters.

    That corrects for longer choices being less likely merely because of their length.
    """
    answer_prefix = context["answer_cue"]

    def encode(item: Choices) -> tuple[tuple[Choices, tuple[TokenSequence, ...]], bool]:
        query = item.query.rstrip()
        query += "" if query.endswith(answer_prefix.strip()) else answer_prefix
        rows, truncated = zip(
            *(continuation(context.eval_model, query, f" {choice}") for choice in item.choices), strict=True
        )
        return (item, rows), any(truncated)

    items, groups = zip(*context.examples(encode), strict=True)
    correct_raw, correct_normalised = [], []
    for item, predictions in zip(items, context.eval_model.predictions(groups), strict=True):
        logprobs = np.array([total_logprob([scores]) for scores in predictions])
        correct_raw.append(logprobs.argmax() == item.gold)
        correct_normalised.append((logprobs / [len(choice) for choice in item.choices]).argmax() == item.gold)
    return context.rate("accuracy", correct_raw) | context.rate("accuracy_norm", correct_normalised)
