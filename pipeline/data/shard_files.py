"""What the names and sizes of a corpus's files say. It imports no numpy, so that commands start quickly."""

from collections import Counter

from pipeline.store.manifest import Snapshot
from pipeline.store.migrations import corpus_source_names

# A shard's file is named SOURCE-GROUP-BLOCK, followed by the suffix of its split.
TRAIN = ".train.bin"
HELD_OUT = ".held-out.bin"


def token_bytes(vocab_size: int) -> int:
    return 2 if vocab_size <= 2**16 else 4


def source_of(shard: str) -> int:
    return int(shard.partition("-")[0])


def tokens_by_source(corpus: Snapshot) -> list[int]:
    """Each source's training tokens."""
    width = token_bytes(corpus.manifest.details.vocabulary.size)
    tokens = Counter[int]()
    for name, file in corpus.manifest.files.items():
        if name.endswith(TRAIN):
            tokens[source_of(name)] += file.size // width
    return [tokens[source] for source in range(len(corpus_source_names(corpus.manifest)))]
