"""The faults in how earlier releases turned gpt-oss's tokens into the text that rewards and raters saw.

The stored completions show them. RL keeps only a sample, so a rare case may be missed.
"""

import re
from contextlib import suppress

from pipeline.config.stage import ChatDataConfig
from pipeline.core.errors import UsageError
from pipeline.data.layouts import read_rows
from pipeline.data.preferences import SAMPLES, read_sampled_prompts
from pipeline.data.stats import DataStats
from pipeline.store.folders import read_json
from pipeline.store.inputs import Stored
from stages.upgrades.work import StoredStage, StoredWork

_LAST_FAULTY_REVISIONS = {"ppo": 3, "grpo": 3, "sample": 2}
_CHANNEL = re.compile(r"final|(?:commentary|analysis) to=functions\.")


def unparsed_channels(work: StoredWork) -> str | None:
    """A completion without reasoning was decoded as it stood, with the name of its channel."""
    if any(map(_CHANNEL.match, _completions(work))):
        return "its completions were read with gpt-oss's channel, such as `final`, as part of their text"
    return None


def lost_tool_calls(work: StoredStage) -> str | None:
    """A call that followed reasoning left only the reasoning. Without tools, that is just a truncated completion."""
    if not any(text.endswith("</think>\n\n") for text in _completions(work)):
        return None
    config = work.current.stage.config
    assert isinstance(config, ChatDataConfig)
    prompts = read_rows(work.current.files, "prompts", DataStats(), config.row_options())
    return "gpt-oss's tool calls were left out of its completions" if any(row.tools for row in prompts) else None


def _completions(work: StoredWork) -> list[str]:
    """The stored completions, if an earlier release read them from gpt-oss."""
    origin = work.manifest.origin
    if origin.revision > _LAST_FAULTY_REVISIONS.get(origin.kind, 0):
        return []
    with suppress(UsageError):  # The work must stay usable once its source is out of reach.
        if _model_type(work) != "gpt_oss":
            return []
        if SAMPLES in work.manifest.files:
            return [text for prompt in read_sampled_prompts(work.snapshot) for text in prompt.samples]
        return [rollout.completion for rollout in work.kept_rollouts()]
    return []


def _model_type(work: StoredWork) -> str | None:
    """That of the policy, or of the model that was sampled."""
    start = work.manifest.origin.inputs["from"]
    policy = work.store.open_input(start) if work.manifest.product == "samples" else work.snapshot
    model = Stored("", policy) if policy else work.start
    return read_json(model.folder(weights=False) / "config.json").get("model_type") if model else None
