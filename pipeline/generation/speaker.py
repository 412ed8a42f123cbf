"""A model on this machine, answering text with text."""

from dataclasses import dataclass
from typing import Self

import torch

from pipeline.data.rows import Message
from pipeline.errors import UsageError
from pipeline.generation.decoder import Request, decode
from pipeline.generation.sampling import Sampling
from pipeline.inputs import Input, Stored
from pipeline.models.loading import Blueprint
from pipeline.models.networks import LanguageModel
from pipeline.store.manifest import refuse_damaged


@dataclass(frozen=True)
class Speaker:
    blueprint: Blueprint
    model: LanguageModel

    @classmethod
    def load(cls, source: Input, precision: str | None = None) -> Self:
        if isinstance(source, Stored):
            refuse_damaged(source.name, source.snapshot.faults(checksums=False))
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        halved = precision == "bf16" if precision else device.type == "cuda" and torch.cuda.is_bf16_supported()
        blueprint = Blueprint(source.folder(), source.product())
        return cls(blueprint, blueprint.frozen(torch.bfloat16 if halved else torch.float32, device))

    def respond(self, prompt: str, raw: bool, sampling: Sampling, max_tokens: int, seed: int) -> str:
        chat, context = self.blueprint.chat, self.blueprint.context
        if raw or self.blueprint.product == "base":
            ids = chat.tokenizer.encode(prompt, verbose=False) or [chat.tokenizer.eos_token_id]
        else:
            ids = chat.prompt([Message(role="user", content=prompt)])
        if len(ids) >= context:
            raise UsageError(f"The prompt has {len(ids)} tokens, and the model's context is {context}. Shorten it.")
        request = Request(tuple(ids), (seed, "generate"))
        [reply] = decode(self.model, [request], sampling, min(max_tokens, context - len(ids)), self.blueprint.stop_ids)
        return chat.decode(reply.ids)
