"""One thread that decodes for many callers. Their replies join the running batch between two tokens."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from pipeline.core.errors import BatonError, UsageError
from pipeline.generation.detokenizer import Detokenizer
from pipeline.generation.engine import DecodeBatch, TokenLogprobs
from pipeline.generation.generator import TextGenerator, TextRequest

# Prompts are read together up to so many tokens, padding included. The running replies wait meanwhile.
_PROMPT_TOKENS_AT_ONCE = 2048


class QueueFull(BatonError):
    """The queue is full."""


@dataclass(frozen=True)
class Delta:
    """What one token added to one reply."""

    line: int
    text: str
    token_logprobs: list[TokenLogprobs] | None  # Of that token, if they were asked for. A stop token has none.
    finish_reason: str | None


@dataclass(eq=False)
class RequestGroup:
    lines: Sequence[TextRequest]
    deliver: Callable[[Delta | Exception], None]  # Called on the scheduler's thread.
    cancelled: bool = False
    open: dict[int, Detokenizer] = field(default_factory=dict)


class Scheduler:
    def __init__(self, generator: TextGenerator, max_batch: int, max_queue: int) -> None:
        self._speaker, self._max_batch, self._max_queue = generator, max_batch, max_queue
        self._waiting: deque[RequestGroup] = deque()
        self._running: list[RequestGroup] = []
        self._batches: list[DecodeBatch] = []  # Several, where caches cannot be joined.
        self._changed, self._closed = threading.Condition(), False
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()

    def check_size(self, replies: int) -> None:
        if replies > self._max_batch:
            raise UsageError(f"That asks for {replies} replies, and the most at once is {self._max_batch}.")

    def submit(self, order: RequestGroup) -> None:
        self.check_size(len(order.lines))
        with self._changed:
            beyond = sum(len(each.lines) for each in self._waiting) + len(order.lines) - self._free()
            if beyond > self._max_queue:
                raise QueueFull
            self._waiting.append(order)
            self._changed.notify()

    def cancel(self, order: RequestGroup) -> None:
        with self._changed:
            order.cancelled = True
            if order in self._waiting:
                self._waiting.remove(order)

    def load(self) -> dict[str, int]:
        with self._changed:
            return {"running": len(self._running), "waiting": len(self._waiting)}

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._thread.join()

    def _free(self) -> int:
        return self._max_batch - sum(len(order.open or order.lines) for order in self._running)

    def _work(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._closed or self._waiting or self._running)
                if self._closed:
                    return
                admitted = self._admit()
            # A failure, as for want of memory, ends the requests that had a part in it, and not the server.
            self._attempt(self._step, [order for order in self._running if order not in admitted])
            self._attempt(lambda: self._begin(admitted), admitted)  # noqa: B023
            for order in self._running:
                self._report(order)
            with self._changed:
                self._running = [order for order in self._running if order.open]
            self._batches = [batch for batch in self._batches if batch.active]

    def _admit(self) -> list[RequestGroup]:
        admitted: list[RequestGroup] = []
        while self._waiting and len(self._waiting[0].lines) <= self._free():
            prompts = {line.request.prompt for order in (*admitted, self._waiting[0]) for line in order.lines}
            if admitted and len(prompts) * max(map(len, prompts)) > _PROMPT_TOKENS_AT_ONCE:
                break
            admitted.append(self._waiting.popleft())
            self._running.append(admitted[-1])
        return admitted

    def _attempt(self, work: Callable[[], None], orders: Sequence[RequestGroup]) -> None:
        try:
            if orders:
                work()
        except Exception as error:
            for order in orders:
                order.cancelled = True
                order.deliver(error)

    def _step(self) -> None:
        for batch in self._batches:
            batch.step()

    def _begin(self, orders: Sequence[RequestGroup]) -> None:
        batch, detokenizers = self._speaker.begin([line for order in orders for line in order.lines])
        for order in orders:
            order.open = {line: detokenizers.pop(0) for line in range(len(order.lines))}
        if not any(running.merge(batch) for running in self._batches):
            self._batches.append(batch)

    def _report(self, order: RequestGroup) -> None:
        for line, detokenizer in list(order.open.items()):
            reply = detokenizer.reply
            if order.cancelled:
                reply.active = False
            else:
                token_logprobs = (
                    None if not reply.token_logprobs else [] if reply.finished else reply.token_logprobs[-1:]
                )
                order.deliver(Delta(line, detokenizer.next_text(), token_logprobs, detokenizer.finish_reason))
            if not reply.active:
                del order.open[line]
