"""Time and memory as the corpus grows tenfold: `python -m benchmarks.growth FOLDER_OF_TEXT`."""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.commands import GPT2, SMALL, baton

for copies in (1, 10):
    with TemporaryDirectory() as store:
        stages = {"tokenize": {"data": [str(Path(sys.argv[1]).resolve())] * copies, "tokenizer": GPT2, "held_out": 0}}
        tokenized = baton({"stages": stages}, Path(store), watch_memory=True)["tokenize"]
        pretrain = {"model": SMALL, "steps": 10, "batch_size": 4}
        trained = baton({"stages": stages | {"pretrain": pretrain}}, Path(store), watch_memory=True)["pretrain"]
    print(
        f"{tokenized['tokens']:,.0f} tokens: tokenized in {tokenized['seconds']:.0f} s "
        f"at {tokenized['megabytes_per_second']:.1f} MB/s and {tokenized['host_bytes'] / 1e9:.2f} GB; "
        f"pretrained in {trained['host_bytes'] / 1e9:.2f} GB"
    )
