"""A reward model's route."""

import asyncio
from collections.abc import Callable
from typing import Any

from fastapi import APIRouter, Request
from fastapi.concurrency import run_in_threadpool

from baton.serve.requests import ScoreRequest
from baton.serve.server import APIError
from pipeline.data.rows import Message, with_reply
from pipeline.data.stats import Dropped
from pipeline.generation.generator import PromptTooLong, check_unicode
from pipeline.generation.scheduler import QueueFull
from pipeline.rewards.models import RewardModel


def scoring_routes(
    reward_model: RewardModel, served: Callable[[str | None], str], max_batch: int, max_queue: int
) -> APIRouter:
    spec = reward_model.spec
    router, turn, held = APIRouter(), asyncio.Lock(), 0

    def encode(messages: list[Message]) -> list[int]:
        check_unicode("".join(message["content"] for message in messages))
        try:
            ids = spec.chat.conversation(messages)
        except Dropped as reason:
            raise APIError(400, f"The conversation cannot be used: {reason}", param="messages") from None
        if len(ids) > spec.context:
            raise PromptTooLong(f"A conversation has {len(ids)} tokens, and the model's context is {spec.context}.")
        return ids

    def logits(conversations: list[list[Message]]) -> tuple[list[float], int]:
        rows = [encode(each) for each in conversations]
        return reward_model.logits(rows), sum(map(len, rows))

    @router.post("/v1/score")
    async def score(body: ScoreRequest, request: Request) -> dict[str, Any]:
        nonlocal held
        model, messages = served(body.model), [each.message() for each in body.messages]
        if len(body.responses or ()) > max_batch:
            raise APIError(400, f"The most `responses` at once is {max_batch}.", param="responses")
        if held > max_queue:
            raise QueueFull
        held += 1
        try:
            async with turn:
                if await request.is_disconnected():
                    raise APIError(499, "The client hung up.")
                whole = [with_reply(messages, each) for each in body.responses] if body.responses else [messages]
                scores, tokens = await run_in_threadpool(logits, whole)
        finally:
            held -= 1
        data = [{"object": "score", "index": index, "score": each} for index, each in enumerate(scores)]
        return {
            "object": "list",
            "model": model,
            "data": data,
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
        }

    return router
