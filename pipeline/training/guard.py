"""The guard: before a stage trains, check that Baton's model gives the same logits as transformers' stock model.

It needs no list of model families, and costs two forward passes on a few tokens, the "probe". The first runs on the
model that transformers has just loaded, before Baton changes it, so no second copy is made.
"""

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from pipeline.core.devices import to_device
from pipeline.data.sequences import TokenSequence
from pipeline.models.spec import ModelSpec

_TOKENS = 24
# For the median token's error, relative to the spread of the logits. An MoE may route a few tokens differently.
_TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 0.1}
_ROUNDING_ULPS = 2


def probe_sequences(spec: ModelSpec) -> list[TokenSequence]:
    """One sequence of ordinary tokens or, for a score model, some of its prefixes."""
    tokenizer = spec.chat.tokenizer
    vocab_size = min(len(tokenizer), spec.config.get_text_config().vocab_size)
    ordinary = np.setdiff1d(np.arange(vocab_size), list(tokenizer.added_tokens_decoder))
    ids = np.random.default_rng(0).choice(ordinary, min(_TOKENS, spec.context))
    if spec.product == "reward":
        return [TokenSequence.for_reward(ids[:length], None) for length in range(len(ids), 0, -5)]
    return [TokenSequence.for_lm(ids)]


@torch.no_grad()
def plain_outputs(spec: ModelSpec, model: PreTrainedModel, device: torch.device) -> tuple[Tensor, float]:
    """What the stock model gives on the probe, in the form of Baton's outputs, and how far rounding could move that."""
    sequences = probe_sequences(spec)
    inputs = [to_device(sequence.inputs, device)[None] for sequence in sequences]
    logits = torch.cat([model.eval()(input_ids=ids, use_cache=False).logits[0] for ids in inputs]).float()
    if spec.product == "reward":
        outputs = logits - getattr(model.config, "score_offset", 0.0)
        spread = max(float(logits.std()), 1.0)
    else:
        outputs = logits.log_softmax(-1).gather(1, to_device(sequences[0].ids[1:, None], device))[:, 0]
        spread = float(logits.nan_to_num(neginf=0).clamp(min=-1e3).std(-1).median())
    has_bf16 = any(parameter.dtype == torch.bfloat16 for parameter in model.parameters())
    dtype = torch.bfloat16 if has_bf16 else torch.float32
    rounding = _ROUNDING_ULPS * torch.finfo(dtype).eps * float(logits.median().abs() + outputs.median().abs())
    return outputs, _TOLERANCE[dtype] * spread + rounding


def logits_fault(outputs: Tensor, plain: Tensor, tolerance: float) -> str | None:
    error = float((outputs - plain).abs().median())
    if error <= tolerance:
        return None
    return f"its logits differ from plain transformers' by {error:.2g}, where rounding explains {tolerance:.2g}"
