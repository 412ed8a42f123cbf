"""Whole messages, as files write them: reasoning, tool calls, and what is trained on."""

import json

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.command import here, here_json
from tests.support.reading import read
from tests.support.small import write_rows
from tests.support.stock import turns
from tests.support.templates import CALL, PLAIN, TOOL_TURNS, TOOLS, template_model

Q, A = turns("Q", "A")
ASK, _, RESULT, ANSWER = TOOL_TURNS
FUNCTION, DEFINITION = CALL["function"], TOOLS[0]["function"]
OPENAI_CALL = CALL | {"function": FUNCTION | {"arguments": json.dumps(FUNCTION["arguments"])}}
PAIR = {"prompt": "Q", "chosen": "A", "rejected": "B"}


@pytest.fixture
def rows(tmp_path):
    return lambda layout, *records, **options: read(write_rows(tmp_path / "rows.jsonl", records), layout, **options)


@pytest.mark.parametrize(
    "record",
    [
        *({"messages": [Q, A | {key: "R"}]} for key in ("reasoning_content", "reasoning", "thinking")),
        {"prompt": "Q", "completion": "A", "reasoning": "R"},
        {"messages": [Q, A], "Reasoning": "R"},
        {"messages": [Q, A | {"content": [{"type": "thinking", "thinking": "R"}, {"type": "text", "text": "A"}]}]},
        {"messages": [Q, A | {"content": [{"type": "reasoning", "value": "R"}, {"type": "text", "value": "A"}]}]},
    ],
)
def test_reasoning_is_kept(rows, record):
    assert rows("chat", record)[0] == [{"messages": [Q, A | {"reasoning_content": "R"}]}]


@pytest.mark.parametrize("record", [{"messages": [Q, A], "reasoning": "off"}, PAIR | {"reasoning": "A is kinder."}])
def test_a_setting_or_a_judges_rationale_is_not_the_replys_reasoning(rows, record):
    assert rows("chat", record)[0] == [{"messages": [Q, A]}]


@pytest.mark.parametrize(
    "tools", [TOOLS, json.dumps(TOOLS), [DEFINITION], json.dumps(DEFINITION), [json.dumps(TOOLS[0])]]
)
@pytest.mark.parametrize(
    "middle",
    [
        [{"role": "assistant", "content": None, "tool_calls": [OPENAI_CALL]}, RESULT],
        [{"role": "assistant", "tool_calls": json.dumps([CALL])}, RESULT],
        [{"from": "function_call", "value": json.dumps(FUNCTION | {"id": CALL["id"]})}, RESULT],
        [{"role": "assistant", "content": [{"type": "tool_call", "value": json.dumps(CALL)}]}, RESULT],
        [
            {
                "role": "assistant",
                "content": [{"type": "tool_use", "id": CALL["id"], "name": "tide", "input": {"port": "Leith"}}],
            },
            {
                "role": "user",
                "content": [{"type": "tool_result", "tool_use_id": CALL["id"], "name": "tide", "content": "14:05"}],
            },
        ],
    ],
)
def test_tool_calls_are_read_in_each_common_form(rows, tools, middle):
    record = {"messages": [ASK, *middle, ANSWER], "tools": tools}
    assert rows("chat", record)[0] == [{"messages": TOOL_TURNS, "tools": TOOLS}]
    assert rows("prompts", record)[0] == [{"prompt": TOOL_TURNS[:3], "tools": TOOLS}]


@pytest.mark.parametrize("writer", ["pyarrow", "save_to_disk", "to_parquet"])
def test_rows_whose_objects_have_different_keys_come_back_from_arrow_as_they_were(tmp_path, writer):
    first = {"messages": TOOL_TURNS, "tools": TOOLS}
    records = [first, json.loads(json.dumps(first).replace("port", "bay"))]
    path = tmp_path / ("saved" if writer == "save_to_disk" else "rows.parquet")
    if writer == "pyarrow":
        pq.write_table(pa.Table.from_pylist(records), path)
    else:
        source = str(write_rows(tmp_path / "rows.jsonl", records))
        getattr(datasets.Dataset.from_json(source, cache_dir=tmp_path / "cache"), writer)(path)
    assert read(path, "chat")[0] == records


def test_a_reply_that_is_written_as_several_turns_is_one_message(rows):
    thought, call = {"role": "assistant", "reasoning_content": "R"}, {"role": "tool_call", "content": json.dumps(CALL)}
    expected = A | {"reasoning_content": "R", "tool_calls": [CALL, CALL]}
    assert rows("chat", {"messages": [Q, thought, A, call, call]})[0] == [{"messages": [Q, expected]}]
    tagged = {"from": "function_call", "value": "<think>R</think>" + f"\n<tool_call>{json.dumps(CALL)}</tool_call>" * 2}
    assert rows("chat", {"messages": [Q, tagged]})[0] == [{"messages": [Q, expected | {"content": ""}]}]


@pytest.mark.parametrize(
    "stray", [{"thinking": False}, {"reasoning": {"effort": "low"}}, {"weight": float("nan")}, {"loss": 1.7}]
)
def test_a_setting_or_a_logged_value_on_a_turn_changes_nothing(rows, stray):
    assert rows("chat", {"messages": [Q, A | stray]})[0] == [{"messages": [Q, A]}]


def test_a_ranking_of_whole_messages_is_dumped_so_that_it_reads_back_the_same(rows):
    [row], _ = rows(
        "ranked", {"prompt": [ASK], "chosen": [TOOL_TURNS[1]], "rejected": [A | {"thinking": "R"}], "tools": TOOLS}
    )
    assert row["response_messages"] == [TOOL_TURNS[1], A | {"reasoning_content": "R"}]
    assert row["responses"][1] == "<think>\nR\n</think>\n\nA"
    assert rows("ranked", row)[0] == [row]


@pytest.mark.parametrize(
    "flag",
    [{"train": False}, {"loss_weight": 0.0}, {"loss_mask": 0}, {"trainable": "false"}, {"masked": True}, {"weight": 0}],
)
def test_a_flagged_reply_is_only_context(rows, flag):
    messages = [PLAIN[0], PLAIN[1] | flag, PLAIN[2], PLAIN[3] | {"weight": 1, "masked": False}]
    assert rows("chat", {"messages": messages})[0] == [
        {"messages": [PLAIN[0], PLAIN[1] | {"train": False}, *PLAIN[2:]]}
    ]
    assert rows("chat", {"messages": [*PLAIN[:3], PLAIN[3] | flag]})[0] == [{"messages": PLAIN[:2]}]
    assert rows("chat", {"messages": messages[:2]})[1].dropped == {"no reply is marked to be trained on": 1}


def test_a_weight_that_cannot_be_honoured_drops_the_row(rows):
    assert rows("chat", {"messages": [Q, A | {"loss_weight": 0.5}]})[1].dropped == {
        "a reply has a loss weight other than 0 or 1": 1
    }


def test_replies_that_are_labelled_bad_are_not_trained_on(rows):
    labels = [{"kto_tag": False}, {"label": 0}, {"label": "False"}, {"label": "0"}, {"label": True}]
    kept, stats = rows("chat", *({"prompt": "Q", "completion": "A"} | label for label in labels))
    assert (len(kept), [reason[:28] for reason in stats.dropped.elements()]) == (
        1,
        ["the reply is labelled as bad"] * 4,
    )
    assert rows("answers", {"question": "Q", "answer": "no", "label": False})[1].kept == 1
    assert rows("chat", {"prompt": "Q", "completion": "A", "label": 0}, columns={"label": None})[1].kept == 1


def test_disputed_pairs_are_counted_by_reason_and_kept_only_if_asked(tmp_path):
    ratings = [{"score_chosen": 8, "score_rejected": 8}, {"chosen_rating": "2", "rejected_rating": "9"}, {"margin": 0}]
    path = write_rows(
        tmp_path / "pairs.jsonl", [PAIR | each for each in [*ratings, {"margin": 1, "score_chosen": None}]]
    )
    reasons = ["chosen and rejected have the same score", "rejected has the higher score", "the margin is 0"]
    assert here_json("data", path)["dropped"] == dict.fromkeys(reasons, 1)
    kept = here_json("data", path, "--keep-disputed-pairs")
    assert (kept["kept"], list(kept["mended"])) == (4, [f"kept, though {reason}" for reason in reasons])


def test_a_system_column_that_splits_every_group_is_named_and_can_be_ignored(rows):
    sheet = [{"system": f"engine {score}", "prompt": "Q", "response": f"A{score}", "score": score} for score in (1, 2)]
    assert "`columns: {system: null}`" in str(rows("ranked", *sheet)[1])
    assert rows("ranked", *sheet, columns={"system": None})[0] == [
        {"prompt": [Q], "responses": ["A1", "A2"], "scores": [1, 2]}
    ]


def test_columns_takes_dotted_paths(rows):
    record = {"request": {"Messages": [Q]}, "result": json.dumps({"choices": [{"message": A}]})}
    columns = {"prompt": "request.messages", "completion": "result.choices.0.message"}
    assert rows("chat", record, columns=columns)[0] == [{"messages": [Q, A]}]
    assert "`columns` names `request.gone`" in str(rows("chat", record, columns={"prompt": "request.gone"})[1])


def test_the_dump_shows_what_is_trained_and_a_rows_kwargs_overrule_the_commands(tmp_path):
    records = [{"messages": PLAIN}, {"messages": PLAIN[:2], "chat_template_kwargs": '{"enable_thinking": true}'}]
    model, path = template_model(tmp_path / "model", "qwen3"), write_rows(tmp_path / "rows.jsonl", records)
    dump = here("data", path, "--dump", "--model", model, "--chat-template-kwargs", '{"enable_thinking": false}').stdout
    trained = [
        [[span["text"] for span in sequence if span["trained"]] for sequence in json.loads(line)["sequences"]]
        for line in dump.splitlines()
    ]
    assert trained == [
        [["It is four.<|im_end|>"], ["Twelve.<|im_end|>"]],
        [["<think>\n\n</think>\n\nIt is four.<|im_end|>"]],
    ]
