"""What curating a corpus is worth, at equal tokens: `python -m benchmarks.curation FOLDER_OF_TEXT TARGET_CORPUS`.

It pretrains on prose with as much junk mixed in, with and without a filter, and measures both on clean prose. Then it
mixes the prose with a little of a target corpus, with and without a last phase that favours the target.
"""

import json
import random
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks.commands import baton
from benchmarks.deduplication import documents

DOCUMENTS = 1_500
PRETRAIN = {"model": {"layers": 2, "width": 128, "heads": 2, "context": 128}, "steps": 300, "batch_size": 16}


def junk(text: str, rng: random.Random) -> str:
    """About as long as the text: a menu, a table of numbers, one line repeated, or a cloud of hashtags."""
    words = text.split()
    lines = rng.choice(
        [
            [f"- {word.title()}" for word in rng.choices(words, k=len(words) * 2 // 3)],
            [" | ".join(str(rng.randrange(10**5)) for _ in range(6)) for _ in words[::8]],
            [" ".join(words[:10])] * (len(words) // 10),
            [" ".join(f"#{word}" for word in rng.sample(words, len(words)))],
        ]
    )
    return "\n".join(lines)


def write(path: Path, texts: list[str]) -> str:
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return str(path)


def pretrained(store: Path, valid: str, tokenize: dict[str, Any], **pretrain: Any) -> dict[str, Any]:
    stages = {"tokenize": tokenize | {"vocab_size": 4096}, "pretrain": PRETRAIN | pretrain}
    return baton({"resources": {"workers": 1}, "evaluate": {"text": valid}, "stages": stages}, store)


def main() -> None:
    rng = random.Random(0)
    texts = documents(Path(sys.argv[1]), rng)
    prose = rng.sample(texts[: len(texts) * 4 // 5], DOCUMENTS)
    crawl = rng.sample([*prose, *(junk(text, rng) for text in prose)], 2 * DOCUMENTS)
    with TemporaryDirectory() as scratch:
        store = Path(scratch, "store")
        valid = write(Path(scratch, "valid.jsonl"), rng.sample(texts[len(texts) * 9 // 10 :], 100))
        data = write(Path(scratch, "crawl.jsonl"), crawl)
        for filters in ([], ["gopher"]):
            result = pretrained(store, valid, {"data": data, "filter": filters})
            print(
                f"Filters {filters}: {result['tokenize']['documents']:,.0f} documents kept, "
                f"{result['pretrain']['text.bits_per_byte']:.3f} bits per byte on clean prose.",
                flush=True,
            )
        sources = [
            {"source": write(Path(scratch, "prose.jsonl"), prose), "name": "prose"},
            {"source": str(Path(sys.argv[2]).resolve()), "name": "target"},
        ]
        steady = {"prose": 9, "target": 1}
        for mixture in ([steady], [steady, {"at": "80%", "weights": {"prose": 1, "target": 3}}]):
            result = pretrained(store, valid, {"data": sources}, mixture=mixture)["pretrain"]
            print(
                f"Mixture {mixture}: held-out loss {result['held_out_loss.target']:.3f} on the target, "
                f"and {result['held_out_loss.prose']:.3f} on the prose.",
                flush=True,
            )


if __name__ == "__main__":
    main()
