"""How often a fine-tuning stage reads each of its sources, and the weights that make that absurd."""

import math
from collections.abc import Mapping

from pipeline.config.sources import mixture_weights
from pipeline.config.stage import TrainingConfig
from pipeline.core.errors import UsageError

_MAX_REPEATS = 50
_SMALL_SHARE = 0.1  # Up to this share of the samples, a few rows are repeated on purpose, as to teach a model its name.


def epochs_by_source(config: TrainingConfig, rows: Mapping[str, int]) -> dict[str, float]:
    """`rows` has the number that each source trains on, in the order of `data`."""
    sizes = [max(size, 1) for size in rows.values()]
    weights = mixture_weights(config.sources()) or sizes
    samples = config.rows_to_train(sum(rows.values()))
    return {
        name: samples * weight / sum(weights) / size for name, weight, size in zip(rows, weights, sizes, strict=True)
    }


def check_repeats(config: TrainingConfig, rows: Mapping[str, int]) -> None:
    """Refuse a source whose weight repeats it far more than the data as a whole, and often enough to be memorised."""
    total_rows = max(sum(rows.values()), 1)
    samples = config.rows_to_train(total_rows)
    steps = math.ceil(samples / config.batch_size)
    # With more epochs than steps, each of its rows is in every batch, however short the run is.
    limit = max(_MAX_REPEATS * samples / total_rows, min(_MAX_REPEATS, steps))
    for name, epochs in epochs_by_source(config, rows).items():
        share = epochs * max(rows[name], 1) / max(samples, 1)
        if epochs > limit and round(share, 2) > _SMALL_SHARE:
            raise UsageError(
                f"`{name}` has {rows[name]:,} of the {total_rows:,} usable rows, and its weight gives it {share:.0%} "
                f"of the samples, so it would be read {epochs:,.0f} times. Lower its `weight`, add rows to it, or "
                "raise `max_length` if that drops its rows."
            )
