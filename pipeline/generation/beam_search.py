"""What is left to transformers: beam search, and encoder-decoder models."""

from collections.abc import Sequence

import torch
from transformers import GenerationConfig, PreTrainedModel

from pipeline.core.errors import UsageError
from pipeline.generation.detokenizer import Detokenizer
from pipeline.generation.engine import Completion
from pipeline.generation.generator import EncodedPrompt, GenerationParams, max_new_tokens_for
from pipeline.models.spec import ModelSpec


def generate_with_transformers(
    spec: ModelSpec, model: PreTrainedModel, cues: Sequence[EncodedPrompt], params: GenerationParams, beams: int
) -> list[str]:
    """Each cue's samples in turn. With no temperature, they are its best beams."""
    sampling, two_part = params.sampling, model.config.is_encoder_decoder
    if params.samples > beams and (beams > 1 or not sampling.temperature):
        raise UsageError(f"{beams} beams cannot give {params.samples} samples. Raise `--beams`, or sample without any.")
    room, *others = {max_new_tokens_for(cue, spec.context, params.max_tokens) for cue in cues}
    if others:  # A batch has one limit on length, and a long prompt must not cut the others' replies short.
        return [text for cue in cues for text in generate_with_transformers(spec, model, [cue], params, beams)]
    # Of the model's own generation config, only the special tokens have a say.
    own = {key: value for key, value in model.generation_config.to_dict().items() if key.endswith("_token_id")}
    drawing = {"temperature": sampling.temperature, "top_k": sampling.top_k or 0, "top_p": sampling.top_p}
    model.generation_config = GenerationConfig(
        **own | {"eos_token_id": spec.stop_ids, "pad_token_id": spec.chat.tokenizer.pad_token_id},
        **drawing if sampling.temperature else {},
        do_sample=bool(sampling.temperature),
        num_beams=beams,
        num_return_sequences=params.samples,
        max_new_tokens=(params.max_tokens or room) if two_part else room,
        repetition_penalty=sampling.repetition_penalty,
    )
    inputs = spec.chat.tokenizer.pad(
        {"input_ids": [list(cue.ids) for cue in cues]},
        padding_side="right" if two_part else "left",
        return_attention_mask=True,
        return_tensors="pt",
    ).to(model.device)
    torch.manual_seed(params.seed % 2**64)
    outputs = model.generate(**inputs)[:, 1 if two_part else inputs["input_ids"].shape[1] :].tolist()
    texts = []
    for index, ids in enumerate(outputs):
        cue = cues[index // params.samples]
        end = next((place for place, token in enumerate(ids) if token in spec.stop_ids), len(ids))
        after = cue.ids if cue.continued and not two_part else ()
        texts.append(
            Detokenizer(Completion(ids[:end], active=False), spec.chat.decode, params.stops, after).next_text()
        )
    return texts
