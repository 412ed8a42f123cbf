"""Log-likelihood evaluations: perplexity, the chat loss, last-word prediction and multiple choice."""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import islice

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
        scored = start + window
        if scored >= len(ids) - 1:
            return


def document_ids(eval_model: EvalModel, text: str) -> np.ndarray:
    chat = eval_model.spec.chat
    return np.array([chat.start_id, *chat.text(text)], dtype=np.int32)


def continuation(eval_model: EvalModel, context: str, rest: str) -> tuple[TokenSequence, bool]:
    """Build the sequence that scores `rest` given `context`, and report whether it was truncated on the left.

    The boundary between the two is tokenized as in lm-evaluation-harness.
    """
    chat = eval_model.spec.chat
    # The context's trailing whitespace belongs to the continuation, as it would in the tokens of the whole text.
    boundary = len(context.rstrip())
    rest = context[boundary:] + rest
    context = context[:boundary]
    context_ids = chat.text(context)
    targets = chat.text(context + rest)[len(context_ids) :]
    if not targets:  # It has merged into the context's last token.
        targets = chat.text(rest)
    if not targets:
        raise Dropped("there is nothing to predict")
    if len(targets) > eval_model.window:
        raise Dropped(f"what is to be predicted is longer than {eval_model.window} tokens")
    if chat.adds_bos or not context_ids:
        context_ids = [chat.start_id, *context_ids]
    ids = [*context_ids, *targets]
    kept = np.array(ids[-eval_model.window - 1 :], dtype=np.int32)
    return TokenSequence.for_lm(kept, prompt_length=len(kept) - len(targets)), len(kept) < len(ids)


def total_logprob(predictions: Iterable[np.ndarray]) -> float:
    return math.fsum(float(prediction[:, 0].sum(dtype=np.float64)) for prediction in predictions)


def is_greedy(prediction: np.ndarray) -> bool:
    """Whether greedy decoding would produce every target."""
    return bool(prediction[:, 1].all())


def example_logprobs(model: EvalModel, examples: Sequence[Sequence[TokenSequence]]) -> list[float]:
    """Return each example's log-probability, summed over its sequences."""
    predictions = iter(model.predict([sequence for sequences in examples for sequence in sequences]))
    return [total_logprob(islice(predictions, len(sequences))) for sequences in examples]


def evaluate_text(context: EvalContext) -> Metrics:
    """Measure bits per byte, and perplexity per token and per word."""
    eval_model = context.eval_model
    stride = resolve_stride(context["stride"], eval_model.window)

    def encode(document: Document) -> tuple[tuple[np.ndarray, int, int], bool]:
        text = document.text
        return (document_ids(eval_model, text), len(text.encode()), len(text.split())), False

    documents, byte_counts, word_counts = zip(*context.examples(encode), strict=True)
    nats, tokens = _nats_and_tokens(eval_model, [list(windows(ids, eval_model.window, stride)) for ids in documents])
    metrics = context.mean("bits_per_byte", np.divide(nats, math.log(2)), byte_counts)
    metrics |= _perplexity(context, "perplexity", nats, tokens)
    metrics |= _perplexity(context, "word_perplexity", nats, word_counts)
    return metrics


def _perplexity(context: EvalContext, name: str, nats: Sequence[float], counts: Sequence[int]) -> Metrics:
    return context.statistic(name, lambda span: perplexity(math.fsum(nats[span]), sum(counts[span])))


def _nats_and_tokens(model: EvalModel, examples: Sequence[Sequence[TokenSequence]]) -> tuple[list[float], list[int]]:
    """Each example's summed cross-entropy, and its number of targets."""
    nats = [-logprob for logprob in example_logprobs(model, examples)]
    tokens = [sum(len(sequence.loss_positions) for sequence in sequences) for sequences in examples]
    return nats, tokens


def evaluate_chat(context: EvalContext) -> Metrics:
    """Measure the SFT loss: the mean cross-entropy of the assistant's tokens."""
    eval_model = context.eval_model
    conversations = context.examples(partial(encode_conversation, eval_model.spec.chat, eval_model.spec.context))
    nats, tokens = _nats_and_tokens(eval_model, conversations)
    return context.mean("loss", nats, tokens) | _perplexity(context, "perplexity", nats, tokens)


def evaluate_last_word(context: EvalContext) -> Metrics:
    """Measure last-word accuracy as in LAMBADA (Paperno et al., 2016): greedy decoding must give all its tokens."""

    def encode(document: Document) -> tuple[TokenSequence, bool]:
        prefix, _, word = document.text.rstrip().rpartition(" ")
        if not prefix.strip():
            raise Dropped("the text has only one word")
        return continuation(context.eval_model, prefix, f" {word}")

    predictions = context.eval_model.predict(context.examples(encode))
    metrics = context.rate("accuracy", [is_greedy(prediction) for prediction in predictions])
    nats = [-total_logprob([prediction]) for prediction in predictions]
    return metrics | _perplexity(context, "perplexity", nats, [1] * len(nats))


def evaluate_choices(context: EvalContext) -> Metrics:
    """Measure multiple-choice accuracy. `accuracy_norm` divides each log-likelihood by the choice's characters.

    That corrects for longer choices being less likely merely because of their length.
    """
    answer_prefix = context["answer_cue"]

    def encode(item: Choices) -> tuple[tuple[Choices, tuple[TokenSequence, ...]], bool]:
        query = item.query.rstrip()
        if not query.endswith(answer_prefix.strip()):
            query += answer_prefix
        encoded = [continuation(context.eval_model, query, f" {choice}") for choice in item.choices]
        sequences, truncated = zip(*encoded, strict=True)
        return (item, sequences), any(truncated)

    items, groups = zip(*context.examples(encode), strict=True)
    correct_raw = []
    correct_normalised = []
    for item, predictions in zip(items, context.eval_model.predictions(groups), strict=True):
        logprobs = np.array([total_logprob([prediction]) for prediction in predictions])
        lengths = [len(choice) for choice in item.choices]
        correct_raw.append(logprobs.argmax() == item.gold)
        correct_normalised.append((logprobs / lengths).argmax() == item.gold)
    return context.rate("accuracy", correct_raw) | context.rate("accuracy_norm", correct_normalised)
