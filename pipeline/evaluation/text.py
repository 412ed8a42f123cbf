"""How well a language model predicts text."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pipeline.data.rows import Document
from pipeline.evaluation.subject import Subject
from pipeline.models.networks import Row, by_row
from pipeline.store.manifest import Metrics

# Longer windows cost much and change little.
_MAX_WINDOW = 4096


@dataclass(frozen=True)
class Text:
    ids: np.ndarray
    size: int  # In bytes of UTF-8.


def encode(subject: Subject, document: Document) -> tuple[Text, bool]:
    chat = subject.blueprint.chat
    ids = np.array([chat.tokenizer.eos_token_id, *chat.text(document.text)], dtype=np.int32)
    return Text(ids, len(document.text.encode())), False


def measure(subject: Subject, texts: Sequence[Text]) -> Metrics:
    """Every token is scored once, in windows that do not overlap. A document starts from EOS."""
    window = min(subject.blueprint.context, _MAX_WINDOW)
    rows = [
        Row.continuing(text.ids[start : start + window + 1])
        for text in texts
        for start in range(0, len(text.ids) - 1, window)
    ]
    logprobs = subject.map(lambda batch: by_row(subject.network(batch, 1.0), batch), rows, window)
    nats = -math.fsum(float(each.sum(dtype=np.float64)) for each in logprobs)
    return {
        "bits_per_byte": nats / math.log(2) / sum(text.size for text in texts),
        "perplexity": math.exp(min(nats / sum(map(len, logprobs)), 700)),
    }
