"""The application: the routes that suit the model, and every error in one shape."""

import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from baton.serve.completions import generating_routes
from baton.serve.scores import scoring_routes
from baton.serve.server import APIError
from pipeline.core.errors import UsageError
from pipeline.generation.generator import PromptTooLong, TextGenerator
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
