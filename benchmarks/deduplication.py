"""Near-deduplication: `python -m benchmarks.deduplication FOLDER_OF_TEXT`.

It cuts the text into documents, and plants a near-copy of every fourth. It reports how many of those Baton removes, its
time and memory on a tenth of the corpus and on all of it, and datatrove's time on all of it, with as many processes.
"""

import json
import os
import random
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks.commands import GPT2, baton

HEADER = "Posted by {} in Stories. Share this page, or sign up for our weekly letter."


def documents(folder: Path, rng: random.Random) -> list[str]:
    """Cut the books into documents of 100 to 600 words, without the Project Gutenberg licence that each repeats."""
    texts = []
    for path in sorted(folder.glob("*.txt")):
        book = path.read_text("utf-8-sig").partition("*** END OF")[0].rpartition("*** START OF")[2]
        words = book.split()
        start = 0
        while True:
            end = start + rng.randint(100, 600)
            if end >= len(words):
                break
            texts.append(" ".join(words[start:end]))
            start = end
    return texts


def near_copy(text: str, rng: random.Random) -> str:
    """Three to five words are changed, and a header or a footer is added."""
    words = text.split()
    added = HEADER.format(rng.randrange(10**6))
    for index in rng.sample(range(len(words)), rng.randint(3, 5)):
        words[index] = rng.choice(words)
    return "\n".join(rng.sample([added, " ".join(words)], 2))


def write_corpus(texts: list[str], folder: Path, rng: random.Random) -> None:
    folder.mkdir()
    copies = [near_copy(text, rng) for text in texts[::4]]
    for name, corpus in (("distinct", texts), ("copies", copies)):
        for part in range(8):
            rows = (json.dumps({"text": text}) + "\n" for text in corpus[part::8])
            (folder / f"{name}-{part}.jsonl").write_text("".join(rows))


def run_baton(folder: Path) -> dict[str, Any]:
    data = [{"source": f"{folder}/{name}-*.jsonl", "name": name} for name in ("distinct", "copies")]
    stage = {"data": data, "tokenizer": GPT2, "deduplicate": "near", "held_out": 0}
    store = folder.with_suffix(".store")
    result = baton({"stages": {"tokenize": stage}}, store, watch_memory=True)["tokenize"]
    [manifest] = store.glob("work/*/artifact.json")
    sources = json.loads(manifest.read_bytes())["body"]["details"]["sources"]
    return result | {source["name"]: 1 - source["kept"] / source["read"] for source in sources}


def time_datatrove(folder: Path) -> float:
    """Its four MinHash steps, at their defaults. It does not tokenize, as Baton's stage also does."""
    from datatrove.executor import LocalPipelineExecutor
    from datatrove.pipeline.dedup import minhash
    from datatrove.pipeline.readers import JsonlReader
    from datatrove.pipeline.writers import JsonlWriter
    from datatrove.utils.hashing import HashConfig

    config = minhash.MinhashConfig(hash_config=HashConfig(hash_fc="sha1"))
    cores = os.cpu_count() or 1
    signatures, buckets, clusters, kept = (f"{folder}.{name}" for name in ("signatures", "buckets", "clusters", "kept"))
    steps = [
        ([JsonlReader(str(folder)), minhash.MinhashDedupSignature(signatures, config)], cores),
        ([minhash.MinhashDedupBuckets(signatures, buckets, config=config)], config.num_buckets),
        ([minhash.MinhashDedupCluster(buckets, clusters, config)], 1),
        ([JsonlReader(str(folder)), minhash.MinhashDedupFilter(clusters), JsonlWriter(kept, compression=None)], cores),
    ]
    began = time.perf_counter()
    for number, (pipeline, tasks) in enumerate(steps):
        LocalPipelineExecutor(pipeline, tasks, min(tasks, cores), f"{folder}.logs{number}", start_method="fork").run()
    return time.perf_counter() - began


def main() -> None:
    rng = random.Random(0)
    texts = documents(Path(sys.argv[1]), rng)
    with TemporaryDirectory() as scratch:
        for name, corpus in (("tenth", texts[: len(texts) // 10]), ("whole", texts)):
            folder = Path(scratch) / name
            write_corpus(corpus, folder, rng)
            megabytes = sum(path.stat().st_size for path in folder.iterdir()) / 1e6
            result = run_baton(folder)
            print(
                f"{megabytes:.1f} MB, {len(corpus):,} distinct documents: {result['seconds']:.1f} s in the stage, "
                f"{result['wall_seconds']:.1f} s in all, {result['megabytes_per_second']:.1f} MB/s kept, "
                f"{result['host_bytes'] / 1e9:.2f} GB. Removed {result['copies']:.2%} of the near-copies, "
                f"and {result['distinct']:.2%} of the rest."
            )
        print(f"datatrove takes {time_datatrove(Path(scratch) / 'whole'):.1f} s on the whole.")


if __name__ == "__main__":
    main()
