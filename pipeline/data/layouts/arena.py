"""Chatbot Arena's table: a list of prompts, a list of replies for each side, and a column for each verdict."""

from pipeline.data.account import Malformed
from pipeline.data.layouts.fields import Fields, as_list, as_number

_VERDICTS = {"winner_model_a": "a", "winner_model_b": "b", "winner_tie": "tie"}


def as_contest(fields: Fields) -> Fields:
    """Two conversations and a winner. Any other row comes back as it is."""
    if not _VERDICTS.keys() <= fields.values.keys():
        return fields
    won = [verdict for column, verdict in _VERDICTS.items() if as_number(fields.values[column], f"`{column}`")]
    if len(won) != 1:
        raise Malformed(f"exactly one of {', '.join(_VERDICTS)} should be 1")
    prompts = as_list(fields.get("prompt"), "the prompt")
    sides = {
        side: [
            {"role": role, "content": content}
            for exchange in zip(prompts, as_list(fields.get(side), f"`{side}`"), strict=False)
            for role, content in zip(("user", "assistant"), exchange, strict=True)
        ]
        for side in ("response_a", "response_b")
    }
    return Fields(sides | {"winner": won[0]})
