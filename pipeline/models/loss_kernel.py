"""The fused loss's kernel, in Triton. It does what `chunked_loss.plain_logprobs` does, in two passes over the logits.

One program takes one token. The first pass finds the log of the softmax's denominator, with a running maximum. The
second overwrites the logits with their gradient, so that no other [tokens, vocabulary] tensor is ever made. Logarithms
are in base 2, which is what the GPU's exponential takes.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from pipeline.models.chunked_loss import LogitTransform

_LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def _transform(logits, scale, softcap, CAPPED: tl.constexpr):  # type: ignore[no-untyped-def]
    """The transformed logits in base 2, and the transform's slope at each."""
    logits = logits.to(tl.float32)
    if CAPPED:
        tanh = 2 * tl.sigmoid(logits * (2 * scale / softcap)) - 1
        return tanh * (softcap * _LOG2_E), scale * (1 - tanh * tanh)
    else:  # noqa: RET505  Triton would compile what follows the `return` too.
        return logits * (scale * _LOG2_E), scale


@triton.jit
def _logprobs_kernel(  # type: ignore[no-untyped-def]
    logits,
    targets,
    upstream,
    logprobs,
    width,
    vocab_size,
    scale,
    softcap,
    CAPPED: tl.constexpr,
    GRADIENT: tl.constexpr,
    BLOCK: tl.constexpr,
):
    token = tl.program_id(0)
    row = logits + token.to(tl.int64) * width
    target = tl.load(targets + token)

    highest = -float("inf")
    totals = tl.zeros([BLOCK], tl.float32)
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        # The mask is by the aligned width, since one by the vocabulary's size would rule out vectorised loads.
        block = tl.load(row + columns, mask=columns < width, other=0, eviction_policy="evict_last")
        exponents, _ = _transform(block, scale, softcap, CAPPED)
        exponents = tl.where(columns < vocab_size, exponents, -float("inf"))
        new_highest = tl.maximum(highest, tl.max(exponents))
        totals = totals * tl.exp2(highest - new_highest) + tl.exp2(exponents - new_highest)
        highest = new_highest
    log_total = highest + tl.log2(tl.sum(totals))
    target_exponent, target_slope = _transform(tl.load(row + target), scale, softcap, CAPPED)
    tl.store(logprobs + token, (target_exponent - log_total) / _LOG2_E)

    if GRADIENT:
        weight = tl.load(upstream + token)
        tl.debug_barrier()  # Every thread has read the target's logit before any overwrites it.
        for start in range(0, width, BLOCK):
            columns = start + tl.arange(0, BLOCK)
            block = tl.load(row + columns, mask=columns < width, other=0, eviction_policy="evict_first")
            exponents, slopes = _transform(block, scale, softcap, CAPPED)
            gradient = tl.where(columns < vocab_size, tl.exp2(exponents - log_total) * (-weight * slopes), 0)
            tl.store(row + columns, gradient, mask=columns < width, eviction_policy="evict_first")
        tl.debug_barrier()  # The target's entry has been written as any other, and now gains its one-hot term.
        tl.store(row + target, (1 - tl.exp2(target_exponent - log_total)) * (weight * target_slope))


def fused_logprobs(
    logits: Tensor, vocab_size: int, targets: Tensor, transform: LogitTransform, upstream: Tensor | None
) -> Tensor:
    tokens, width = logits.shape
    logprobs = logits.new_empty(tokens, dtype=torch.float32)
    block, warps = _block_and_warps(width)
    _logprobs_kernel[tokens,](
        logits,
        targets,
        logprobs if upstream is None else upstream.contiguous(),
        logprobs,
        width,
        vocab_size,
        float(transform.scale),
        float(transform.softcap or 0),
        CAPPED=bool(transform.softcap),
        GRADIENT=upstream is not None,
        BLOCK=block,
        num_warps=warps,
    )
    return logprobs


def _block_and_warps(width: int) -> tuple[int, int]:
    """The fastest on an H100. With long rows, fewer programs must run at once for the second pass to hit the cache.

    Autotuning would choose by the clock, and so give other bits after a resume.
    """
    if width > 2**16:
        return 32768, 32
    block = min(triton.next_power_of_2(width), 8192)
    return block, max(block // 512, 1)
