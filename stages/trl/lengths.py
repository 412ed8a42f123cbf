"""Counting the examples that a trainer drops or truncates at its `max_length`, which TRL does in silence."""

from collections.abc import Sequence
from typing import Any

from pipeline.core.errors import UsageError
from pipeline.data.stats import DataStats
from stages.trl.rows import Row

# The columns of token ids that are joined into a sequence, for each form of a prepared dataset.
_SEQUENCES = (("prompt_ids", "chosen_ids"), ("prompt_ids", "rejected_ids"), ("prompt_ids", "completion_ids"))


def count_overlong(trainer: Any, rows: Sequence[Row], stats: DataStats) -> None:
    """Correct `stats` by the dataset that the trainer has prepared from `rows`."""
    dataset = trainer.train_dataset
    max_length = getattr(trainer.args, "max_length", None)
    if not max_length:
        return
    is_unpaired = "chosen" in rows[0] and "label" in dataset.column_names and "label" not in rows[0]
    examples = len(rows) * (2 if is_unpaired else 1)
    if getattr(trainer.args, "packing", False):  # It drops nothing, and only one strategy truncates.
        packed = dataset["seq_lengths"] if trainer.args.packing_strategy == "bfd" else []
        dropped = 0
        truncated = sum(length >= max_length for lengths in packed for length in lengths)
    else:
        dropped = examples - len(dataset)
        truncated = _count_truncated(dataset, max_length)
    if not dropped and not truncated:
        return

    if examples != stats.kept:
        stats.kept = examples
        stats.notices.append("The counts are of TRL's examples. A row makes one for each of its replies or pairs.")
    stats.truncated = truncated
    stats.drop_kept(f"too long for `args.max_length`, {max_length:,} tokens", dropped)
    if not stats.kept:
        raise UsageError(f"No row is left to use: {stats}")


def _count_truncated(dataset: Any, max_length: int) -> int:
    if "input_ids" in dataset.column_names:  # These are cut already, so one that fits exactly is counted too.
        return sum(len(ids) >= max_length for ids in dataset["input_ids"])
    sequences = [parts for parts in _SEQUENCES if set(parts) <= set(dataset.column_names)]
    if not sequences:
        return 0
    return sum(any(len(row[prompt]) + len(row[rest]) > max_length for prompt, rest in sequences) for row in dataset)
