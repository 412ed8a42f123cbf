"""A model that answers text with text."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count, islice
from typing import Self

import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel

from pipeline.core.errors import UsageError
from pipeline.data.rows import Message
from pipeline.data.stats import Dropped
from pipeline.generation.detokenizer import Detokenizer
from pipeline.generation.engine import Completion, DecodeBatch, Request
from pipeline.generation.kv_cache import kv_cache_for
from pipeline.generation.sampling import SamplingParams
from pipeline.models.frozen import load_for_inference, spec_of
from pipeline.models.model import LanguageModel
from pipeline.models.spec import ModelSpec
from pipeline.store.inputs import Input


class PromptTooLong(UsageError):
    """A prompt leaves no room for a reply."""


@dataclass(frozen=True)
class EncodedPrompt:
    """A prompt as the model takes it."""

    ids: tuple[int, ...]
    continued: bool = False  # The reply goes on with the prompt's text, where otherwise it begins a turn.
    stops: tuple[str, ...] = ()


@dataclass(frozen=True)
class GenerationParams:
    sampling: SamplingParams
    max_tokens: int | None  # By default all that the context has room for.
    seed: int
    stops: tuple[str, ...] = ()
    samples: int = 1
    top_logprobs: int | None = None


@dataclass(frozen=True)
class TextRequest:
    """One reply that is wanted."""

    request: Request
    stops: tuple[str, ...]
    after: tuple[int, ...]


def encode_text(spec: ModelSpec, text: str, raw: bool) -> EncodedPrompt:
    """A text as a user's message or, if `raw` or the model was never taught to chat, as one to continue."""
    if not raw and spec.product == "chat":
        return encode_chat(spec, [Message(role="user", content=text)])
    return EncodedPrompt(tuple(spec.chat.raw(check_unicode(text)) or [spec.chat.start_id]), continued=True)


def encode_chat(spec: ModelSpec, messages: Sequence[Message]) -> EncodedPrompt:
    """A model that was never taught to chat is given a transcript to continue."""
    transcript = check_unicode("".join(f"{each['role'].title()}: {each['content']}\n" for each in messages))
    if spec.product == "base":
        return EncodedPrompt((spec.chat.start_id, *spec.chat.text(f"{transcript}Assistant:")), stops=("\nUser:",))
    try:
        return EncodedPrompt(tuple(spec.chat.prompt(messages)))
    except Dropped as reason:
        raise UsageError(f"The conversation cannot be used: {reason}") from None


def max_new_tokens_for(cue: EncodedPrompt, context: int, max_tokens: int | None) -> int:
    if len(cue.ids) >= context:
        raise PromptTooLong(f"The prompt has {len(cue.ids)} tokens, and the model's context is {context}. Shorten it.")
    return min(max_tokens or context, context - len(cue.ids))


def check_unicode(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise UsageError("The text is not valid Unicode. Send it as UTF-8.") from None
    return text


@dataclass(frozen=True)
class TextGenerator:
    spec: ModelSpec
    model: LanguageModel

    @classmethod
    def load(cls, source: Input, precision: str | None = None) -> Self:
        frozen = load_for_inference(spec_of(source), precision)
        return cls(frozen.spec, frozen.model)

    def requests(self, cues: Sequence[EncodedPrompt], params: GenerationParams) -> list[TextRequest]:
        """Each cue's samples in turn. A sample's noise depends on the seed and its number among that cue's."""
        lines, numbers = [], defaultdict[EncodedPrompt, Iterator[int]](count)
        for cue in cues:
            room = max_new_tokens_for(cue, self.spec.context, params.max_tokens)
            for sample in islice(numbers[cue], params.samples):
                key = (params.seed, "generate", sample)
                request = Request(cue.ids, key, params.sampling, room, params.top_logprobs)
                lines.append(TextRequest(request, params.stops + cue.stops, cue.ids if cue.continued else ()))
        return lines

    def begin(self, lines: Sequence[TextRequest]) -> tuple[DecodeBatch, list[Detokenizer]]:
        batch = DecodeBatch(self.model, [line.request for line in lines], self.spec.stop_ids)
        return batch, [self._detokenizer(line, reply) for line, reply in zip(lines, batch.replies, strict=True)]

    def stream(self, lines: Sequence[TextRequest]) -> Iterator[list[str]]:
        """After each token, what has been added to each reply."""
        batch, detokenizers = self.begin(lines)
        yield [each.next_text() for each in detokenizers]
        while batch.active:
            batch.step()
            yield [each.next_text() for each in detokenizers]

    def generate(self, lines: Sequence[TextRequest]) -> list[str]:
        return ["".join(pieces) for pieces in zip(*self.stream(lines), strict=True)] if lines else []

    @torch.inference_mode()
    def next_logits(self, cue: EncodedPrompt) -> Tensor:
        max_new_tokens_for(cue, self.spec.context, 1)
        return self.model.logits(kv_cache_for(self.model).extend(torch.tensor([cue.ids], device=self.model.device)))

    def _detokenizer(self, line: TextRequest, reply: Completion) -> Detokenizer:
        return Detokenizer(reply, self.spec.chat.decode, line.stops, line.after)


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
