"""The application: the routes that suit the model, and every error in one shape."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from typing import Any

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from baton.serve.completions import generating_routes
from baton.serve.requests import ScoreRequest
from baton.serve.server import APIError
from pipeline.core.errors import UsageError
from pipeline.data.rows import Message, with_reply
from pipeline.data.stats import Dropped
from pipeline.generation.generator import PromptTooLong, TextGenerator, check_unicode
from pipeline.generation.scheduler import QueueFull, Scheduler
from pipeline.models.frozen import FrozenModel
from pipeline.rewards.models import RewardModel


def model_app(frozen: FrozenModel, names: Sequence[str], max_batch: int, max_queue: int) -> FastAPI:
    """The model is listed under the first of its names, and answers to all."""
    card = {"id": names[0], "object": "model", "created": int(time.time()), "owned_by": "baton"}
    generator = TextGenerator(frozen.spec, frozen.model)
    scheduler = None if frozen.spec.product == "reward" else Scheduler(generator, max_batch, max_queue)

    def served(asked: str | None) -> str:
        if asked not in (None, *names):
            raise APIError(404, f"There is no model `{asked}` here, only `{names[0]}`.", "model_not_found", "model")
        return names[0]

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        yield
        if scheduler:
            scheduler.close()

    # The pages of documentation would load scripts from elsewhere.
    app = FastAPI(openapi_url=None, lifespan=lifespan)
    for kind in (APIError, RequestValidationError, HTTPException, QueueFull, UsageError, Exception):
        app.add_exception_handler(kind, _refuse)
    if scheduler:
        app.include_router(generating_routes(generator, scheduler, served))
    else:
        app.include_router(scoring_routes(RewardModel(frozen), served, max_batch, max_queue))

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [card]}

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> dict[str, Any]:
        return card | {"id": served(name)}

    @app.get("/health")
    async def health() -> dict[str, Any]:
        return {"status": "ok", **(scheduler.load() if scheduler else {})}

    return app


async def _refuse(request: Request, error: Exception) -> Response:
    return _as_refusal(request, error).response()


def _as_refusal(request: Request, error: Exception) -> APIError:
    match error:
        case APIError():
            return error
        case RequestValidationError():
            first = error.errors()[0]
            if len(path := first["loc"][1:]) and first["type"] != "json_invalid":
                return APIError(400, f"{'.'.join(map(str, path))}: {first['msg']}.", param=str(path[0]))
            return APIError(400, "The body must be a JSON object, sent as application/json.")
        case HTTPException():
            return APIError(error.status_code, f"{request.method} {request.url.path}: {error.detail}.")
        case QueueFull():
            return APIError(429, "The queue is full. Try again shortly.", "rate_limit_exceeded")
        case UsageError():
            return APIError(400, str(error), "context_length_exceeded" if isinstance(error, PromptTooLong) else None)
    return APIError(500, "The server failed. Its log says why.")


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
