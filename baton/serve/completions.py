"""The two completion routes. Requests wait on the event loop, while the scheduler's thread decodes for them all."""

import asyncio
import json
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import JSONResponse, StreamingResponse

from baton.serve.requests import ChatCompletionRequest, CompletionRequest, GenerationRequest
from baton.serve.responses import ChatResponse, CompletionResponse, ResponseBuilder
from baton.serve.server import APIError
from pipeline.generation.detokenizer import TokenBytes
from pipeline.generation.generator import EncodedPrompt, TextGenerator, TextRequest, encode_chat, encode_text
from pipeline.generation.scheduler import Delta, RequestGroup, Scheduler


def generating_routes(generator: TextGenerator, scheduler: Scheduler, served: Callable[[str | None], str]) -> APIRouter:
    router, spec = APIRouter(), generator.spec
    fragments, vocab_size = (
        TokenBytes(spec.chat.tokenizer.backend_tokenizer),
        generator.model.hf_model.get_input_embeddings().num_embeddings,
    )

    def cue(prompt: str | list[int]) -> EncodedPrompt:
        if isinstance(prompt, str):
            return encode_text(spec, prompt, raw=True)
        if not prompt or min(prompt) < 0 or max(prompt) >= vocab_size:
            raise APIError(400, f"A prompt's tokens must be one or more ids below {vocab_size}.", param="prompt")
        return EncodedPrompt(tuple(prompt), continued=True)

    @router.post("/v1/completions")
    async def complete(body: CompletionRequest, request: Request) -> Response:
        model, prompts = served(body.model), body.prompts()
        scheduler.check_size(len(prompts) * body.n)
        cues = await run_in_threadpool(lambda: [cue(prompt) for prompt in prompts])
        texts = [each if isinstance(each, str) else spec.chat.decode(each) for each in prompts]
        openings = [text * body.echo for text in texts for _ in range(body.n)]
        answer = CompletionResponse(model, fragments, sum(len(each.ids) for each in cues), openings)
        return await _respond(_pieces(scheduler, generator.requests(cues, body.params()), request), answer, body)

    @router.post("/v1/chat/completions")
    async def chat(body: ChatCompletionRequest, request: Request) -> Response:
        model = served(body.model)
        given = await run_in_threadpool(encode_chat, spec, [turn.message() for turn in body.messages])
        answer = ChatResponse(model, fragments, len(given.ids), [""] * body.n)
        return await _respond(_pieces(scheduler, generator.requests([given], body.params()), request), answer, body)

    return router


def _pieces(scheduler: Scheduler, lines: Sequence[TextRequest], request: Request) -> AsyncIterator[Delta]:
    """Submits at once, so that a full queue is known before a stream's status has been sent."""
    loop, queue = asyncio.get_running_loop(), asyncio.Queue[Delta | Exception]()

    def deliver(item: Delta | Exception) -> None:
        loop.call_soon_threadsafe(queue.put_nowait, item)

    async def cancel_on_hanging_up() -> None:
        while (await request.receive())["type"] != "http.disconnect":  # It also comes when the response has gone.
            pass
        scheduler.cancel(order)
        queue.put_nowait(APIError(499, "The client hung up."))

    async def pieces() -> AsyncIterator[Delta]:
        active = len(lines)
        while active:
            if isinstance(item := await queue.get(), Exception):
                raise item if isinstance(item, APIError) else APIError(500, f"Decoding failed: {item!r:.300}")
            active -= item.finish_reason is not None
            yield item

    scheduler.submit(order := RequestGroup(lines, deliver))
    request.state.watcher = loop.create_task(cancel_on_hanging_up())  # The loop itself holds a task only weakly.
    return pieces()


async def _respond(pieces: AsyncIterator[Delta], answer: ResponseBuilder, body: GenerationRequest) -> Response:
    if not body.stream:
        return JSONResponse(answer.whole([piece async for piece in pieces]))

    def event(value: Any) -> str:
        return f"data: {json.dumps(value)}\n\n"

    async def events() -> AsyncIterator[str]:
        yield "".join(map(event, answer.first_chunks()))
        try:
            async for piece in pieces:
                yield "".join(map(event, answer.chunks(piece)))
            if body.stream_options.include_usage:
                yield event(answer.usage_chunk())
        except APIError as refusal:
            yield event(refusal.body)
        yield "data: [DONE]\n\n"

    return StreamingResponse(events(), media_type="text/event-stream", headers={"Cache-Control": "no-cache"})
