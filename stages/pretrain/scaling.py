"""Rules for scale: the settings that follow from a model's size and its tokens.

The rates are measured up to 124M parameters and 39M tokens, by `benchmarks.ladder` and one run on an H100. The rest is
extrapolated.
"""

TOKENS_PER_PARAMETER = 20  # Compute-optimal, by Hoffmann et al., 2022.
MIN_WARMUP_STEPS = 10


def small_model_lr_factor(parameters: int) -> float:
    """Below 2.6M parameters the best rate of the tuned Muon keeps rising, and faster than it falls above."""
    return min(max(2.6e6 / parameters, 1) ** 0.6, 4)


def batch_tokens(tokens: float) -> float:
    """Two power laws that meet at 1.3B tokens. The first goes through Baton's trials, and the second is nanochat's."""
    return 2**19 * min((tokens / 1.3e9) ** 0.72, (tokens / 1.3e9) ** 0.383)


def weight_decay(lr: float, steps: int, tokens_per_parameter: float) -> float:
    """The weights forget over `1 / (lr * decay)` steps, which is best a set share of the run (Bergsma et al., 2025)."""
    timescale = steps * 1.08 * tokens_per_parameter**-0.53
    return float(f"{min(1 / (lr * timescale), 1):.2g}")


def warmup_steps(steps: int) -> int:
    return max(MIN_WARMUP_STEPS, steps // 100)


def wide_model_warmup_steps(steps: int) -> int:
    """With fewer than about 40, a wide model's loss rises again as the rate peaks. A short run cannot spare so many."""
    return min(40, steps // 4)


def beta2(batch_tokens: int) -> float:
    """Adam's second moment averages over about the same number of tokens at any batch size, within the usual range."""
    return round(min(max(0.99 ** (batch_tokens / 4096), 0.95), 0.99), 4)


def initial_stds(width: int) -> tuple[float, float]:
    """For linear layers and for embeddings. Small blocks let the embeddings dominate the residual stream at first.

    Tied embeddings then give each token a logit of `std * width` for itself, so that product is kept near 10.
    """
    return 0.008, min(max(9.6 / width, 0.02), 0.05)
