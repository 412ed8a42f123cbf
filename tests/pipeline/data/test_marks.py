"""A row's own marks are honoured, or it is dropped with the reason."""

import pytest

from tests.support.reading import read
from tests.support.small import write_rows
from tests.support.stock import turns

CHAT = {"messages": turns("Which bird is this?", "A wren.")}
PAIR = {"prompt": "Which bird is this?", "chosen": "A wren.", "rejected": "A cow."}
ROWS = {"chat": CHAT, "prompts": CHAT, "answers": CHAT, "ranked": PAIR, "text": {"text": "A wren."}}


@pytest.fixture
def parsed(tmp_path):
    return lambda row, layout="chat", **options: read(write_rows(tmp_path / "rows.jsonl", [row]), layout, **options)


def corrected(mark):
    first, wrong, second, right = turns("Two and two?", "Five.", "Try again.", "Four.")
    return {"messages": [first, wrong | mark, second, right]}


@pytest.mark.parametrize(
    ("mark", "trained"),
    [
        ({"mask": True}, False),
        ({"Mask": "TRUE"}, False),
        ({"mask": False}, True),
        ({"mask": None}, True),
        ({"step_loss_mask": 0}, False),
        ({"loss_scale": 0.0}, False),
        ({"label": False}, False),
        ({"label": 0}, True),
        ({"loss": "false"}, False),
        ({"train_detail": [{"begin_offset": 0, "end_offset": 4, "train": False}]}, False),
    ],
)
def test_a_masked_reply_is_only_context(parsed, mark, trained):
    [row], _ = parsed(corrected(mark))
    assert [turn.get("train", True) for turn in row["messages"][1::2]] == [trained, True]


@pytest.mark.parametrize(
    ("mark", "reason"),
    [
        ({"mask": 1}, "may mean either"),
        ({"train_detail": [{"train": False}, {"train": True}]}, "only part of a reply"),
        ({"images": ["wren.jpg"]}, "has an image"),
    ],
)
def test_a_turn_whose_marks_cannot_be_honoured_drops_its_row(parsed, mark, reason):
    rows, stats = parsed(corrected(mark))
    assert rows == []
    assert reason in next(iter(stats.dropped))


@pytest.mark.parametrize("layout", ["chat", "ranked", "text"])
@pytest.mark.parametrize(
    "mark", [{"weight": 0}, {"sample_weight": "0,0"}, {"train": False}, {"mask": True}, {"loss_mask": [0, 1]}]
)
def test_a_row_that_is_marked_not_to_be_trained_on_is_dropped_unless_the_column_is_ignored(parsed, layout, mark):
    [name] = mark
    rows, stats = parsed(ROWS[layout] | mark, layout)
    assert rows == []
    assert f"columns: {{{name}: null}}" in next(iter(stats.dropped))
    assert parsed(ROWS[layout] | mark, layout, columns={name: None})[0] == parsed(ROWS[layout], layout)[0]


@pytest.mark.parametrize("mark", [{"weight": 1}, {"weight": "1.00"}, {"weight": "12 kg"}, {"mask": "User"}])
def test_a_row_is_kept_if_its_weight_is_1_or_is_no_loss_weight(parsed, mark):
    assert parsed(CHAT | mark)[0] == [CHAT]


@pytest.mark.parametrize("weight", [0.3, 2])
def test_a_row_with_another_weight_is_refused_unless_the_column_is_ignored(parsed, weight):
    rows, stats = parsed(CHAT | {"weight": weight})
    assert rows == []
    assert f"its `weight` is {weight}" in stats.bad_rows[0]
    assert "columns: {weight: null}" in stats.bad_rows[0]
    assert parsed(CHAT | {"weight": weight}, columns={"weight": None})[0] == [CHAT]


@pytest.mark.parametrize("layout", ["chat", "ranked", "prompts", "answers"])
def test_a_row_with_an_image_column_is_dropped_if_that_is_filled(parsed, layout):
    for media in ({"images": ["wren.jpg"]}, {"Image": {"bytes": None, "path": "wren.jpg"}}, {"audio": "wren.wav"}):
        rows, stats = parsed(ROWS[layout] | media, layout)
        assert rows == []
        assert "has an image" in next(iter(stats.dropped))
        assert parsed(ROWS[layout] | media, layout, columns={"images": None})[1].kept == 1
    for nothing in ([], "[]", None, False, "", {"bytes": None, "path": None}):
        assert parsed(ROWS[layout] | {"images": nothing}, layout)[1].kept == 1


@pytest.mark.parametrize(
    ("column", "system"), [("Use Latin.", "Use Latin.\n\nBe brief."), ("Be brief. ", "Be brief."), ("", "Be brief.")]
)
def test_a_system_column_beside_a_system_turn_is_kept_once(parsed, column, system):
    opening = [{"role": "system", "content": "Be brief."}]
    assert parsed({"system": column, "messages": opening + CHAT["messages"]})[0][0]["messages"][0]["content"] == system
    sides = {side: [*opening, {"role": "assistant", "content": PAIR[side]}] for side in ("chosen", "rejected")}
    assert parsed(PAIR | sides | {"system": column}, "ranked")[0][0]["prompt"][0]["content"] == system


def test_a_pair_with_an_implicit_prompt_keeps_its_system_column(parsed):
    row = {"system": "Be brief.", "chosen": "The sky is blue.", "rejected": "The sky is green."}
    assert parsed(row, "ranked")[0][0]["prompt"][0] == {"role": "system", "content": "Be brief."}
    assert parsed(row, "chat")[0][0]["messages"][0] == {"role": "system", "content": "Be brief."}


@pytest.mark.parametrize(("winner", "reply"), [("model_a", "A cow."), ("model_b", "A wren.")])
def test_the_winner_of_two_conversations_is_the_one_that_is_imitated(parsed, winner, reply):
    row = {"conversation_a": turns("Which?", "A cow."), "conversation_b": turns("Which?", "A wren."), "winner": winner}
    assert parsed(row)[0] == [{"messages": turns("Which?", reply)}]
