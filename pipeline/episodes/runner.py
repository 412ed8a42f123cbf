"""Running episodes on a generator, each at its own pace.

    trajectories = runner.run([Episode(row, prompt, key), ...])

An episode is a coroutine, `_play`, which yields what it waits for: a completion, or a call of the user's code. The
runner resumes each as soon as that is over, so a slow tool holds up only its own episode. When a turn is submitted
thus depends on the clock. Its tokens do not, given a generator that is batch-invariant.

Episodes of several versions of the weights may be in flight on one generator. A turn then also waits for its version.
The generator finishes what it has, and changes to the oldest version that is waited for.
"""

import math
import sys
import time
from collections import deque
from collections.abc import Callable, Sequence
from collections.abc import Generator as Coroutine
from concurrent import futures
from contextlib import redirect_stdout
from dataclasses import dataclass, field
from typing import Any

from pipeline.config.tools import Ending
from pipeline.core import activity
from pipeline.core.errors import UsageError
from pipeline.core.rng import RngKey
from pipeline.data.rows import Prompt, PromptCompletion, Question
from pipeline.episodes.session import PendingCall, Session, ToolResult
from pipeline.episodes.toolbox import Toolbox
from pipeline.episodes.trajectory import EpisodeRow, SampledRow, Trajectory
from pipeline.episodes.transcript import Transcript
from pipeline.generation.generator import Completion, Generator, Request
from pipeline.generation.replies import ReplyFormat
from pipeline.generation.sampling import SamplingParams
from pipeline.generation.text import EncodedPrompt
from pipeline.models.spec import ModelSpec

Awaited = Completion | PendingCall | int  # The last is a version of the weights.

_MAX_OPEN_EPISODES = 1024  # With tools, each has a thread and an instance of the environment.
_MALFORMED = ToolResult.error("the tool call is malformed, so nothing was run.")


@dataclass(eq=False)
class Episode:
    """One attempt at a row. The runner fills in the fields from `ended` on."""

    row: Prompt | Question  # With the toolbox's tools.
    prompt: EncodedPrompt  # The row's, before an environment adds to it.
    key: RngKey
    version: int | None = None  # Of the weights that take all its turns. By default, whichever the generator has.
    ended: bool = False
    trajectory: Trajectory = field(default_factory=Trajectory)
    environment: object = None
    faults: list[str | None] = field(default_factory=list)  # For each call that ran a tool: how it failed, if it did.
    has_tools: bool = False

    @property
    def sample(self) -> PromptCompletion:
        """The episode as rewards take it."""
        trajectory = self.trajectory
        row = self.row
        assert isinstance(row, Prompt)
        fields: dict[str, Any] = vars(row) | {"completion_ids": trajectory.sampled_ids}
        if not self.has_tools:
            return SampledRow(**fields), trajectory.text
        fields["prompt"] = trajectory.messages[: trajectory.prompt_messages]
        row = EpisodeRow(
            **fields,
            messages=trajectory.messages,
            environment=self.environment,
            environment_reward=trajectory.environment_reward,
        )
        return row, trajectory.text


class EpisodeRunner:
    """Runs episodes. More may be started while others are in flight."""

    def __init__(
        self,
        generator: Generator,
        spec: ModelSpec,
        toolbox: Toolbox,
        sampling: SamplingParams,
        max_new_tokens: int,
        max_length: int,
        load_version: Callable[[int], None] | None = None,
    ) -> None:
        """`max_new_tokens` bounds each turn, and `max_length` a turn together with its prompt.

        `load_version` gives the generator the weights that an episode asks for.
        """
        self._load_version = load_version
        self._generator = generator
        self._spec = spec
        self._toolbox = toolbox
        self._sampling = sampling
        self._max_new_tokens = max_new_tokens
        self._max_length = max_length
        self._reply_format = ReplyFormat(spec)
        self._queued: deque[Episode] = deque()
        self._open: dict[Coroutine[Awaited, None, None], Awaited] = {}  # Each coroutine, with what it waits for.
        self._faults = _FaultRate()

    def run(self, episodes: Sequence[Episode]) -> list[Trajectory]:
        """Run the episodes to their ends, and then release the generator's KV cache."""
        try:
            self.start(episodes)
            self.finish(episodes)
        finally:
            self.release()
        return [episode.trajectory for episode in episodes]

    def start(self, episodes: Sequence[Episode]) -> None:
        self._queued += episodes
        self._admit()

    def advance(self, seconds: float = math.inf) -> bool:
        """Take a step of the generator or, if every episode waits for a tool, wait up to `seconds` for the first.

        Returns whether anything has happened.
        """
        with redirect_stdout(sys.stderr):  # Tools may print.
            was_busy = self._generator.is_busy
            if was_busy:
                self._generator.step()
                activity.tick()
            else:
                self._wait(seconds)
            ready = [coroutine for coroutine, awaited in self._open.items() if _is_over(awaited)]
            for coroutine in ready:
                self._resume(coroutine)
            self._admit()
        return was_busy or bool(ready)

    def finish(self, episodes: Sequence[Episode]) -> None:
        """Advance until these episodes have ended. Raise if they show that the tools are broken.

        If the generator is then idle, its KV cache is released, since a reward model may need the memory.
        """
        for episode in episodes:
            while not episode.ended:
                assert self._open, "The episode was not started."
                self.advance()
        self._faults.check([fault for episode in episodes for fault in episode.faults])
        if not self._generator.is_busy:
            self._generator.release()

    def release(self) -> None:
        """Abandon the episodes in flight, and release the generator's KV cache."""
        for coroutine in self._open:
            coroutine.close()
        self._open.clear()
        self._queued.clear()
        self._generator.release()

    def _play(self, episode: Episode) -> Coroutine[Awaited, None, None]:
        session = Session(self._toolbox, episode.row)
        transcript = Transcript(self._spec, self._reply_format, episode.row, episode.prompt, self._max_length)
        trajectory = transcript.trajectory
        try:
            opening = yield from session.reset()
            if opening:
                transcript.extend_prompt(opening)
            trajectory.version = self._generator.version if episode.version is None else episode.version
            trajectory.ending = yield from self._take_turns(episode, session, transcript)
            trajectory.environment_reward = yield from session.reward()
        finally:
            session.close()
        episode.trajectory = trajectory
        episode.environment = session.instance
        episode.has_tools = not self._toolbox.is_empty
        episode.ended = True

    def _take_turns(
        self, episode: Episode, session: Session, transcript: Transcript
    ) -> Coroutine[Awaited, None, Ending]:
        for turn in range(self._toolbox.max_turns):
            if not transcript.prompt or not transcript.room:
                return "context"
            max_tokens = min(self._max_new_tokens, transcript.room)
            key = (*episode.key, "turn", turn) if turn else episode.key
            if episode.version is not None:
                yield episode.version
            [completion] = self._generator.submit([Request(transcript.prompt, key, self._sampling, max_tokens)])
            yield completion
            finished = transcript.add_turn(completion)
            if not finished:
                return "max_new_tokens" if max_tokens == self._max_new_tokens else "context"

            calls = transcript.parse_calls() if session.has_tools else []
            if calls is None:
                transcript.add_results([_MALFORMED])
                continue
            if not calls:
                return "answer"
            results = []
            for call in calls:  # In order, since one may depend on the state that another leaves.
                result = yield from session.call(call["function"])
                results.append(result)
            episode.faults += [result.fault for result in results if result.fault or not result.is_error]
            transcript.add_results(results)
        return "max_turns"

    def _admit(self) -> None:
        while self._queued and (self._toolbox.is_empty or len(self._open) < _MAX_OPEN_EPISODES):
            self._resume(self._play(self._queued.popleft()))
        self._submit_oldest_version()

    def _submit_oldest_version(self) -> None:
        versions = {coroutine: awaited for coroutine, awaited in self._open.items() if isinstance(awaited, int)}
        if not versions:
            return
        oldest = min(versions.values())
        if oldest != self._generator.version:
            if self._generator.is_busy:
                return
            assert self._load_version
            self._load_version(oldest)
        for coroutine, version in versions.items():
            if version == oldest:
                self._resume(coroutine)

    def _resume(self, coroutine: Coroutine[Awaited, None, None]) -> None:
        activity.tick()
        awaited = next(coroutine, None)
        if awaited is None:
            self._open.pop(coroutine, None)
        else:
            self._open[coroutine] = awaited

    def _wait(self, seconds: float) -> None:
        calls = [awaited for awaited in self._open.values() if isinstance(awaited, PendingCall)]
        if not calls or len(calls) < len(self._open):
            return
        deadline = min(call.deadline for call in calls)
        timeout = min(deadline - time.monotonic(), seconds, 1.0)
        if deadline < math.inf:  # This wait will end, so the watchdog must not take it for a hang.
            activity.tick()
        futures.wait([call.future for call in calls], timeout, return_when=futures.FIRST_COMPLETED)


def _is_over(awaited: Awaited) -> bool:
    if isinstance(awaited, PendingCall):
        return awaited.is_over
    return isinstance(awaited, Completion) and not awaited.active


class _FaultRate:
    """Tells broken tools from a policy that sometimes misuses them, by how many calls raise or time out."""

    _MAX_SHARE = 0.95
    _MIN_CALLS = 64
    _MIN_FIRST_CALLS = 8  # Fewer are enough while no call at all has worked.

    def __init__(self) -> None:
        self._faults: list[str | None] = []
        self._has_worked = False

    def check(self, faults: Sequence[str | None]) -> None:
        self._faults += faults
        self._has_worked |= None in faults
        calls = len(self._faults)
        if calls < (self._MIN_CALLS if self._has_worked else self._MIN_FIRST_CALLS):
            return
        failed = [fault for fault in self._faults if fault]
        self._faults = []
        if len(failed) > self._MAX_SHARE * calls:
            raise UsageError(
                f"{len(failed)} of the last {calls} tool calls failed. If the model is at fault, have the tool return "
                f"its complaint as text. In the last of them, {failed[-1]}"
            )
