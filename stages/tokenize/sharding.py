"""Text to token shards.

Files are gathered into bundles, and a bundle's text is cut into blocks, each of which becomes one shard. Both follow
from the corpus alone. A task reads a bundle and encodes every so-manyth block, so any number of tasks gives the same
shards, and even a single compressed file is shared out.
"""

import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, groupby

import numpy as np
from tokenizers import Tokenizer

from pipeline.data.account import Account
from pipeline.data.files import DataFile
from pipeline.data.layouts import read_rows
from pipeline.data.shards import HELD_OUT, TRAIN, token_dtype
from pipeline.errors import Damaged, Stopped
from pipeline.store.manifest import Manifest, Snapshot
from pipeline.store.work import Work, part_slot

_BATCH_CHARACTERS = 2**18


def bundles(files: Sequence[DataFile], size: int) -> Iterator[list[DataFile]]:
    bundle: list[DataFile] = []
    held = 0
    for file in files:
        bundle.append(file)
        held += file.size
        if held >= size:
            yield bundle
            bundle, held = [], 0
    if bundle:
        yield bundle


def whole_part(work: Work, name: str) -> Snapshot | None:
    """A part that an earlier attempt committed. A damaged one is cleared away, to be made again."""
    with suppress(Damaged):
        part = work.open(part_slot(name))
        if part is None or not part.faults():
            return part
    work.remove(part_slot(name))
    return None


@dataclass(frozen=True)
class Sharder:
    work: Work
    vocabulary: Snapshot
    shard_bytes: int
    held_out: float
    asked_to_stop: Callable[[], bool]

    def run(self, number: int, bundle: list[DataFile], stripe: int, stripes: int) -> tuple[list[Snapshot], Account]:
        """The shards of one stripe of a bundle, and the account of the whole bundle."""
        account, shards = Account(), []
        encoder = Tokenizer.from_file(str(self.vocabulary.path("tokenizer.json")))
        encoder.no_truncation()
        encoder.no_padding()
        encoder.encode_special_tokens = True  # Despite its name: a document that spells one out stays text.
        texts = (document.text for document in read_rows(bundle, "text", account))
        for block, documents in _runs(texts, self.shard_bytes):
            name = f"{number:06d}-{block:06d}"
            if block % stripes == stripe:
                shards.append(whole_part(self.work, name) or self._write(name, documents, encoder))
        return shards, account

    def _write(self, name: str, texts: Iterable[str], encoder: Tokenizer) -> Snapshot:
        facts = self.vocabulary.manifest.details
        dtype, end = token_dtype(facts["vocab_size"]), [facts["eos_id"]]
        counts = dict.fromkeys(("documents", "bytes", "tokens", "held_out_tokens"), 0)
        with self.work.draft() as draft:
            with (
                (draft.folder / (name + TRAIN)).open("wb") as train,
                (draft.folder / (name + HELD_OUT)).open("wb") as held,
            ):
                for _, run in _runs(texts, _BATCH_CHARACTERS):
                    if self.asked_to_stop():
                        raise Stopped("Stopped. The shards so far are saved.")
                    batch = list(run)
                    for text, encoding in zip(batch, encoder.encode_batch_fast(batch, False, False), strict=True):
                        raw, ids = text.encode(), np.fromiter(chain(encoding.ids, end), dtype)
                        # By content, so that no copy of a held-out document is trained on.
                        kept_back = zlib.crc32(raw) < self.held_out * 2**32
                        (held if kept_back else train).write(ids.tobytes())
                        counts["held_out_tokens" if kept_back else "tokens"] += len(ids)
                        counts["documents"] += 1
                        counts["bytes"] += len(raw)
            files = draft.seal()
        origin = self.vocabulary.manifest.origin.model_copy(update={"data": []})
        manifest = Manifest(origin=origin, product="tokens", prefix=draft.prefix, files=files, details=counts)
        return self.work.commit(part_slot(name), manifest)


def _runs(texts: Iterable[str], size: int) -> Iterator[tuple[int, Iterator[str]]]:
    """Numbered runs of texts, each ending once it has `size` characters. None is held in memory."""
    number = filled = 0

    def run_of(text: str) -> int:
        nonlocal number, filled
        if filled >= size:
            number, filled = number + 1, 0
        filled += len(text)
        return number

    return groupby(texts, run_of)
