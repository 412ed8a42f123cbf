"""Continuous batching: which rows are prefilled and decoded next. It works on the host, and reads no clock.

Rows are admitted in order, while there is a place in the decode batch and room for their prompts. Prefill takes all of
a row's tokens but the last, which is the input of its first decode step. When pages run out, the newest row gives its
own up, and goes back to the head of the queue. The oldest row is never the one, so every row ends in time.
"""

from collections import deque
from collections.abc import Mapping

from pipeline.generation.pages import PageAllocator, PageTables
from pipeline.generation.rows import Row
from pipeline.models.kv_cache import Window, pages_for
from pipeline.models.paged_batch import Span


def pages_held(length: int, window: Window, chunk: int) -> int:
    """The most pages that a sequence holds on its way to `length` tokens, if it grows by `chunk` tokens at a time."""
    if window:
        return min(pages_for(length), pages_for(window + chunk) + 1)
    return pages_for(length)


class Scheduler:
    """`chunk` is the most tokens in a prefill pass, and `rope_limit` is LongRoPE's original context."""

    def __init__(
        self, limits: Mapping[Window, int], max_rows: int, chunk: int, rope_limit: int | None, is_hybrid: bool = False
    ) -> None:
        self.pages = PageAllocator(limits, slots=max_rows if is_hybrid else 0)
        self.waiting: deque[Row] = deque()
        self.running: dict[Row, PageTables] = {}  # The oldest first.
        self._max_rows = max_rows
        self._chunk = chunk
        self._rope_limit = rope_limit
        self._in_prefill: list[PageTables] = []  # The sequences of the pass that is under way.

    def add(self, row: Row) -> None:
        self.waiting.append(row)

    def drop_ended(self) -> None:
        for row in [row for row in self.running if not row.completion.active]:
            self.pages.close(self.running.pop(row))
        self._drop_aborted_head()

    def _drop_aborted_head(self) -> None:
        """The queue may be long, so an aborted row stays in it until it comes first."""
        while self.waiting and not self.waiting[0].completion.active:
            self.waiting.popleft()

    def next_prefill(self, max_spans: int) -> list[Span]:
        """Admit rows, and return the next prefill pass. `end_prefill` must follow, even if there is none."""
        spans: list[Span] = []
        room = self._chunk
        while room and len(spans) < max_spans:
            row = next(reversed(self.running), None)  # Only the newest can be partly prefilled.
            if row is None or self._is_prefilled(row):
                if self._admit():
                    continue
                break
            sequence = self.running[row]
            start = sequence.cached
            end = min(start + room, len(row.tokens) - 1)
            if not self._grow(sequence, end):
                break
            spans.append(self._span(row, start, end))
            self._in_prefill.append(sequence)
            room -= end - start
            sequence.cached = end
            # Each layer stores all of a pass's tokens before it attends, so the same pass may already share these.
            self.pages.publish(sequence, row.tokens, with_partial_page=self._is_prefilled(row))
        return spans

    def end_prefill(self) -> dict[Window, list[tuple[int, int]]]:
        """Free the pages that the pass has left behind, and return those that must be copied now."""
        for sequence in self._in_prefill:
            self.pages.trim(sequence)
        self._in_prefill.clear()
        return self.pages.take_copies()

    def _admit(self) -> bool:
        """Start the first waiting row, if that leaves each running one a page to grow into."""
        self._drop_aborted_head()
        if not self.waiting or len(self.running) == self._max_rows:
            return False
        row = self.waiting[0]
        prefix = row.tokens[:-1]
        sequence = self.pages.open(prefix, variant=f"{row.version} {self._has_long_rope(row)}".encode())
        for window, pool in self.pages.pools.items():
            needed = pages_held(len(row.tokens) - sequence.cached, window, self._chunk)
            if self.running and pool.available < needed + len(self.running):
                self.pages.close(sequence)
                return False
        self.pages.copy_partial_page(sequence, prefix)
        self.running[self.waiting.popleft()] = sequence
        return True

    def next_decode(self, max_steps: int) -> dict[Row, int]:
        """Choose the rows to decode, each with its number of steps, and give them the pages for those."""
        steps = {}
        for row, sequence in list(self.running.items()):
            if row not in self.running or not self._is_prefilled(row):
                break
            count = min(max_steps, row.max_length - len(row.tokens))
            if self._rope_limit and not self._has_long_rope(row):
                count = min(count, self._rope_limit - sequence.cached)
            while row in self.running and not self._grow(sequence, sequence.cached + count):
                self._preempt(next(reversed(self.running)))
            if row in self.running:
                steps[row] = count
        return steps

    def _grow(self, sequence: PageTables, length: int) -> bool:
        """Only a row that runs alone, and so has nothing to wait for, may take the pools past their limits."""
        return self.pages.grow(sequence, length, past_limits=len(self.running) == 1)

    def decode_span(self, row: Row) -> Span:
        return self._span(row, len(row.tokens) - 1, len(row.tokens))

    def end_decode(self, row: Row) -> None:
        """Account for the tokens that the row has gained."""
        sequence = self.running[row]
        sequence.cached = len(row.tokens) - 1
        self.pages.publish(sequence, row.tokens)
        self.pages.trim(sequence)
        if sequence.cached == self._rope_limit and row.completion.active:
            self._preempt(row)  # Its cached keys have the short frequencies.

    def _preempt(self, row: Row) -> None:
        self.pages.close(self.running.pop(row))
        self.waiting.appendleft(row)

    def _is_prefilled(self, row: Row) -> bool:
        return self.running[row].cached == len(row.tokens) - 1

    def _has_long_rope(self, row: Row) -> bool:
        return self._rope_limit is not None and len(row.tokens) > self._rope_limit

    def _span(self, row: Row, start: int, end: int) -> Span:
        rope_offset = (self._rope_limit or 0) if self._has_long_rope(row) else 0
        sequence = self.running[row]
        return Span(row.tokens[start:end], start, sequence.tables, rope_offset, sequence.slot)
