"""The column names that Baton knows. The first of each is its own, which `columns:` maps to any other."""

import re
from functools import lru_cache

FIELDS: dict[str, tuple[str, ...]] = {
    "text": ("text", "document", "content", "body"),
    "messages": ("messages", "conversations", "conversation", "dialogue", "dialog", "chat"),
    "system": ("system", "system_prompt", "system_message"),
    "tools": ("tools", "functions"),
    "history": ("history",),
    "prompt": ("prompt", "instruction", "question", "query", "problem"),
    "input": ("input", "context"),
    "completion": ("completion", "response", "output", "solution", "answer", "reply"),
    "responses": ("responses", "completions", "answers", "replies", "outputs"),
    "scores": ("scores", "ratings", "rewards"),
    "ranks": ("ranks",),
    "chosen": ("chosen", "preferred_output", "chosen_response", "response_chosen", "response_j"),
    "rejected": ("rejected", "non_preferred_output", "rejected_response", "response_rejected", "response_k"),
    "score": ("score", "rating", "overall_score", "reward", "fine_grained_score", "helpfulness"),
    "rank": ("rank", "ranking"),
    "rater": (
        "rater",
        "rater_id",
        "annotator",
        "annotator_id",
        "labeler",
        "labeller",
        "reviewer",
        "judge",
        "worker_id",
    ),
    "group": ("group", "group_id", "prompt_id", "question_id"),
    "response_a": (
        "response_a",
        "answer_a",
        "reply_a",
        "output_a",
        "completion_a",
        "option_a",
        "responsea",
        "conversation_a",
    ),
    "response_b": (
        "response_b",
        "answer_b",
        "reply_b",
        "output_b",
        "completion_b",
        "option_b",
        "responseb",
        "conversation_b",
    ),
    "choices": ("choices", "options", "endings"),
    "gold": ("gold", "answerkey", "answer_key", "answer_index"),
    "winner": ("winner", "preferred", "preference", "better", "best", "choice", "better_response_id", "label"),
}
NUMBERED_RESPONSE = re.compile(r"(?:response|answer|reply|output|completion|option)_?([0-9])")
_KNOWN = {name for names in FIELDS.values() for name in names}


@lru_cache(maxsize=4096)
def normalize_column(name: object) -> str:
    """A column's name without its letter case, spacing and padding."""
    return re.sub(r"[\s_-]+", "_", str(name).strip("\ufeff").strip().lower())


def is_known_column(name: object) -> bool:
    return normalize_column(name) in _KNOWN or bool(NUMBERED_RESPONSE.fullmatch(normalize_column(name)))


def is_turn(value: object) -> bool:
    return isinstance(value, dict) and bool({normalize_column(key) for key in value} & {"role", "from"})
