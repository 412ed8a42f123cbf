import json
import re
from pathlib import Path

import pytest

from pipeline.core.errors import UsageError
from tests.support.reading import read
from tests.support.small import SHARED, write_rows
from tests.support.stock import turns

SYSTEM = {"role": "system", "content": "S"}
Q, QA = turns("Q"), turns("Q", "A")


def sharegpt(*pairs):
    return [{"from": who, "value": said} for who, said in pairs]


@pytest.fixture
def rows(tmp_path):
    def reading(layout, *records, **options):
        if isinstance(records[0], str):
            (path := tmp_path / "rows.csv").write_text("\n".join(records))
            return read(path, layout, **options)
        return read(write_rows(tmp_path / "rows.jsonl", records), layout, **options)

    return reading


CHATS = [
    ({"messages": QA}, QA),
    ({"Messages": [{"Role": "User", "Content": [{"type": "text", "text": "Q"}]}, QA[1]]}, QA),
    ({"messages": json.dumps(QA)}, QA),
    ({"messages": repr(QA)}, QA),
    ({"conversations": sharegpt(("human", "Q"), ("gpt", "A")), "system": "S"}, [SYSTEM, *QA]),
    ({"instruction": "Q", "input": "", "output": "A"}, QA),
    ({"instruction": "Q", "input": "I", "output": "A", "history": [["H", "R"]]}, turns("H", "R", "Q\n\nI", "A")),
    ({"instruction": "Q", "context": "C", "response": "A", "category": "qa"}, turns("Q\n\nC", "A")),
    ({"input": "Q", "output": "A"}, QA),
    ({"PROMPT": "Q", "Completion": "A<|endoftext|>"}, QA),
    ({"prompt": Q, "completion": QA[1:]}, QA),
    ({"System Prompt": "S", "question": "Q", "answer": 42.0}, [SYSTEM, *turns("Q", "42")]),
    ({"prompt": "Q", "completion": "<s>gone</s>"}, turns("Q", "<s>gone</s>")),
    ({"prompt": "Q", "completion": "Human: hi\n\nAssistant: hello"}, turns("Q", "Human: hi\n\nAssistant: hello")),
    ({"text": "\n\nHuman: Q\n\nAssistant: A"}, QA),
    ({"instruction": "Q", "input": "", "context": "C", "output": "A"}, turns("Q\n\nC", "A")),
    ({"input": "Q", "context": "C", "output": "A"}, turns("Q\n\nC", "A")),
    ({"instruction": "I", "question": "Q", "answer": "A"}, turns("I\n\nQ", "A")),
    ({"prompt": "Do: Q", "instruction": "Q", "answer": "A"}, turns("Do: Q", "A")),
    ({"problem": "Q", "solution": "A", "answer": "4"}, QA),
    ({"messages": QA, "history": [["H", "R"]]}, turns("H", "R", "Q", "A")),
    ({"conversation": turns("H", "R"), "prompt": "Q", "response": "A"}, turns("H", "R", "Q", "A")),
    ({"messages": QA, "prompt": "Q", "response": "A"}, QA),
    ({"messages": repr(turns("' '} {", "A")).replace("}, {", "}\n {")}, turns("' '} {", "A")),
    ({"messages": turns("unanswered", "", "Q", "A")}, QA),
]


@pytest.mark.parametrize(("record", "messages"), CHATS)
def test_a_chat_layout_gives_its_conversation_and_serves_as_a_prompt(rows, record, messages):
    assert rows("chat", record)[0] == [{"messages": messages}]
    assert rows("prompts", record)[0] == [{"prompt": messages[:-1]}]


def node(role, text, rank=None, replies=(), **more):
    return {"role": role, "text": text, "rank": rank, "replies": list(replies), **more}


RANKINGS = [
    {"prompt": "Q", "responses": ["bad", "good"], "scores": ["-1", "2,5"]},
    {"prompt": "Q", "responses": ["bad", "good"], "ranks": [2, 1]},
    {"prompt": Q, "responses": ["good", "bad"]},
    {"Instruction": "Q", "Chosen": "good", "Rejected": "bad"},
    {"prompt": "Q", "chosen": turns("Q", "good"), "rejected": turns("Q", "bad"), "messages": turns("Q", "good")},
    {"chosen": turns("Q", "good"), "rejected": turns("Q", "bad")},
    {"chosen": "\n\nHuman: Q\n\nAssistant: good", "rejected": "\n\nHuman: Q\n\nAssistant: bad"},
    {"prompt": "\n\nHuman: Q\n\nAssistant:", "chosen": "good", "rejected": "bad"},
    {"chosen": "Q good", "rejected": "Q bad"},
    {
        "conversations": sharegpt(("human", "Q")),
        "chosen": sharegpt(("gpt", "good"))[0],
        "rejected": sharegpt(("gpt", "bad"))[0],
    },
    {
        "input": {"messages": Q, "tools": []},
        "preferred_output": turns("", "good")[1:],
        "non_preferred_output": turns("", "bad")[1:],
    },
    {
        "instruction": "Q",
        "completions": [{"response": "bad", "overall_score": 3}, {"response": "good", "overall_score": "8"}],
    },
    {"prompt": "Q", "responses": "['good' 'bad']"},
    {"conversation_a": turns("Q", "bad"), "conversation_b": turns("Q", "good"), "winner": "model_b"},
    {"prompt": '["Q"]', "response_a": '["bad"]', "response_b": '["good"]'}
    | {"winner_model_a": "0", "winner_model_b": "1", "winner_tie": "0"},
    {"question": "Q", "response_j": "good", "response_k": "bad"},
    {"prompt": node("prompter", "Q", replies=[node("assistant", "bad", 1), node("assistant", "good", 0)])},
    {"prompt": "Q", "Response A": "bad", "Response B": "good", "Winner": "B"},
    {"prompt": "Q", "response_a": "good", "response_b": "bad", "winner": "model_a"},
    {"prompt": "Q", "response_1": "good", "response_2": "bad", "preferred": 1},
    {"prompt": "Q", "response_0": "bad", "response_1": "good", "better_response_id": 1},
]


def best_first(row):
    assert len(set(row["scores"])) == len(row["scores"])
    return [response for _, response in sorted(zip(row["scores"], row["responses"], strict=True), reverse=True)]


@pytest.mark.parametrize("record", RANKINGS)
def test_a_ranked_layout_puts_the_better_response_higher_and_serves_as_a_prompt(rows, record):
    [row], _ = rows("ranked", record)
    assert (row["prompt"], best_first(row)) == (Q, ["good", "bad"])
    assert rows("prompts", record)[0] == [{"prompt": Q}]


def test_a_tree_gives_a_group_at_every_depth_without_deleted_replies(rows):
    deeper = node("prompter", "R", replies=[node("assistant", "c", 0), node("assistant", "d", 1)])
    replies = [node("assistant", "a", 1, [deeper]), node("assistant", "b", 0), node("assistant", "x", 2, deleted=True)]
    groups, stats = rows("ranked", {"prompt": node("prompter", "Q", replies=replies)})
    assert [(row["prompt"], best_first(row)) for row in groups] == [(Q, ["b", "a"]), (turns("Q", "a", "R"), ["c", "d"])]
    assert str(stats) == "read 1 rows as 2 groups, kept 2"


def test_a_sheet_gathers_a_prompts_rows_from_anywhere_and_averages_raters_scores(rows):
    sheet = ("Prompt;Response;Score;Rater", "Q;a;1,5;r1", "R;c;1;r1", "Q;b;3;r1", "R;d;0;r2", "Q;a;2,5;r2", "S;e;1;r2")
    groups, stats = rows("ranked", *sheet)
    assert [(row["responses"], row["scores"]) for row in groups] == [(["a", "b"], [2, 3]), (["c", "d"], [1, 0])]
    assert (stats.records, stats.dropped) == (6, {"there is only one response": 1})
    assert rows("prompts", *sheet)[0] == [{"prompt": turns(each)} for each in "QRS"]


def test_in_a_sheet_rank_1_is_best_and_each_rater_ranks_alone(rows):
    groups, _ = rows("ranked", "prompt,response,rank,rater", "Q,a,2,r1", "Q,b,1,r1", "Q,a,1,r2", "Q,c,2,r2")
    assert list(map(best_first, groups)) == [["b", "a"], ["a", "c"]]


def test_ranks_decide_where_they_are_mapped_or_the_scores_are_blank(rows):
    [mapped], _ = rows("ranked", "prompt,response,score,Platz", "Q,good,3,1", "Q,bad,9,2", columns={"rank": "Platz"})
    [blank], _ = rows("ranked", "prompt,response,score,rank", "Q,good,,1", "Q,bad,,2")
    assert best_first(mapped) == best_first(blank) == ["good", "bad"]


def test_a_cell_that_happens_to_be_a_columns_name_is_not_taken_for_the_header(rows):
    kept, stats = rows("text", "id,review", "1,Fine", "2,Text", "3,Poor")
    assert (kept, stats.records) == ([], 3)


def test_a_text_file_has_a_prompt_on_each_line(tmp_path):
    (path := tmp_path / "prompts.txt").write_text("Q\n\nR\n")
    assert read(path, "prompts")[0] == [{"prompt": turns(each)} for each in "QR"]


def test_columns_maps_everything_else_and_outranks_a_name_that_baton_knows(rows):
    columns = {"prompt": "Frage", "response": "Antwort", "rank": "score"}
    [row], _ = rows("ranked", "Umfrage 2026", "Frage,Antwort,score,prompt", "Q,good,1,x", "Q,bad,2,y", columns=columns)
    assert (row["prompt"], best_first(row)) == (Q, ["good", "bad"])


@pytest.mark.parametrize(
    ("layout", "record", "reason"),
    [
        ("text", {"text": " "}, "the text is empty"),
        ("chat", {"prompt": "Q", "completion": "A", "label": False}, "labelled as bad"),
        ("chat", {"prompt": "", "completion": "A"}, "the prompt is empty"),
        ("chat", {"prompt": "Q", "completion": None}, "there is no reply"),
        ("chat", {"messages": [{"role": "user", "content": [{"type": "image"}]}, QA[1]]}, "not text"),
        ("ranked", {"prompt": "Q", "chosen": "a", "rejected": "a"}, "identical"),
        ("ranked", {"prompt": "Q", "chosen": "a", "rejected": ""}, "a response is empty"),
        ("ranked", {"prompt": "Q", "responses": ["a", "b"], "scores": [1, 1]}, "tied"),
        ("ranked", {"prompt": "Q", "response_a": "a", "response_b": "b", "winner": "tie (bothbad)"}, "tied"),
        ("ranked", {"chosen": turns("Q", "a"), "rejected": turns("R", "b")}, "differ before the last reply"),
    ],
)
def test_a_row_that_teaches_nothing_is_dropped_with_its_reason(rows, layout, record, reason):
    kept, stats = rows(layout, record)
    assert not kept
    assert reason in next(iter(stats.dropped))


@pytest.mark.parametrize(
    ("layout", "record", "complaint"),
    [
        ("chat", {"frage": "Q", "antwort": "A"}, "found `frage`, `antwort`. Map other names with `columns`"),
        ("chat", {"messages": [{"role": "narrator", "content": "Q"}]}, "the role 'narrator'"),
        ("ranked", {"prompt": "Q", "responses": ["a", "b"], "scores": [1]}, "2 responses and 1 scores"),
        ("ranked", {"prompt": "Q", "responses": ["a", "b"], "scores": [1, float("nan")]}, "should be a number"),
        ("ranked", {"prompt": "Q", "responses": ["a", "b"], "scores": ["1,234", 2]}, "may mean 1234 or 1.234"),
        ("ranked", {"prompt": "Q", "responses": ["a", "b"], "ranking": [1, 0]}, "`ranking` may order the responses"),
        ("ranked", {"prompt": "Q", "responses": ["a", "b"], "likes": [1, 5]}, "`likes` may order"),
        ("ranked", {"prompt": "Q", "responses": ["a", "b"], "chosen_index": 1}, "`chosen_index` may order"),
        ("ranked", {"prompt": "Q", "responses": [{"text": "a", "likes": 1}]}, "each response has `likes`"),
        ("ranked", {"question": "Q", "answers": ["a", "b"]}, "may all be right"),
        ("ranked", {"title": "Why so?", "chosen": "I do", "rejected": "I don't"}, "If `title` is it"),
        ("ranked", {"prompt": "Q", "response_a": "2", "response_b": "3", "winner": "2"}, "quotes another"),
        ("ranked", {"prompt": "Q", "response_a": "x", "response_b": "y", "winner": "both, B more"}, "should be A"),
        ("ranked", {"prompt": "Q", "responses": "a or b"}, "should be a list"),
        ("ranked", {"frage": "Q", "chosen": "a", "rejected": "b"}, "there is no `prompt`"),
        ("ranked", {"prompt": "Q", "response_a": "x", "response_b": "y", "winner": "C"}, "should be A, B or tie"),
    ],
)
def test_a_row_that_could_be_misread_is_malformed_with_the_cause(rows, layout, record, complaint):
    assert complaint in rows(layout, record)[1].bad_rows[0]


def test_a_winner_of_0_between_a_and_b_refuses_the_file_as_1_is_then_unclear(rows):
    with pytest.raises(UsageError, match="line 3: a winner is 0"):
        rows("ranked", "prompt,response_a,response_b,winner", "Q,a,b,1", "R,c,d,0")


def test_every_example_in_the_manual_reads(tmp_path):
    manual = (Path(__file__).parents[3] / "docs" / "data.md").read_text()
    examples = re.findall(r"```(jsonl|csv) (\w+)\n(.*?)```", manual, re.DOTALL)
    assert len(examples) > 5
    for suffix, layout, text in examples:
        (path := tmp_path / f"example.{suffix}").write_text(text)
        _, stats = read(path, layout)
        assert stats.kept
        assert not stats.dropped


@pytest.mark.skipif(not SHARED.exists(), reason="needs the shared public data")
class TestPublicData:
    @pytest.mark.parametrize(("folder", "layout"), [("chat", "chat"), ("preferences", "ranked")])
    def test_every_file_reads_with_no_settings_and_serves_as_prompts(self, folder, layout):
        for path in (SHARED / "data" / folder).iterdir():
            for stats in (read(path, layout)[1], read(path, "prompts")[1]):
                assert stats.kept > 0.9 * stats.read
                assert not stats.bad_rows

    def test_the_odd_rows_are_handled_and_counted(self):
        def stats(name, layout):
            return read(SHARED / "data" / name, layout)[1]

        assert stats("preferences/hh_helpful_base_test.jsonl.gz", "ranked").dropped == {
            "the conversations differ before the last reply": 9,
            "a response is empty": 4,
            "the responses are identical": 2,
        }
        assert stats("chat/prompt_completion_commongen.jsonl", "chat").repaired == {
            "a spelled-out end token is removed": 200
        }
        assert stats("chat/axolotl_*", "chat").repaired == {"a turn with an empty reply is removed": 1}


@pytest.mark.parametrize(
    ("record", "answer"),
    [
        ({"messages": turns("Q", "10 x 3 = 30 eggs in 6 nests"), "answer": "30"}, "30"),
        ({"question": "Q", "response": "I think there are 31", "answer": 30}, "30"),
        ({"question": "Q", "solution": "So 30", "answer": float("nan")}, "So 30"),
        ({"question": "Q", "answer": "30<|endoftext|>"}, "30"),
        ({"question": "Q", "answer": [{"role": "assistant", "content": "30"}]}, "30"),
    ],
)
def test_a_filled_answer_column_is_the_reference_answer(tmp_path, record, answer):
    path = tmp_path / "questions.jsonl"
    path.write_text(json.dumps(record))
    assert read(path, "answers")[0] == [{"prompt": turns("Q"), "answer": answer}]


def test_a_prompt_may_have_a_list_of_accepted_answers(tmp_path):
    path = tmp_path / "prompts.jsonl"
    path.write_text(json.dumps({"question": "Q", "answer": ["30", "thirty"]}))
    assert read(path, "prompts")[0] == [{"prompt": turns("Q")}]
    assert "the completion should be text" in read(path, "chat")[1].bad_rows[0]
