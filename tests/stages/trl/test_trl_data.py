"""What a `trl` stage's trainer is given, and what the stage says of it."""

import pytest

from pipeline.core.errors import UsageError
from pipeline.data.sources import files_of
from stages.trl.data import read_dataset
from tests.stages.trl.test_trl import trl
from tests.support.small import recipe_of, run_here, snapshot, write_rows
from tests.support.stock import turns

PLAIN = {"messages": turns("Hi", "Hello")}
AS_COMPLETION = {"prompt": turns("Hi"), "completion": turns("Hi", "Hello")[1:]}


def recipe_on(folder, trainer, *files, args=None, **keys):
    paths = [str(write_rows(folder / f"{number}.jsonl", rows)) for number, rows in enumerate(files)]
    return recipe_of(folder, mine=trl(trainer, args={"max_steps": 1} | (args or {}), **keys) | {"data": paths})


def read(folder, trainer, *files, args=None):
    config = recipe_on(folder, trainer, *files, args=args).stages["mine"].config
    return read_dataset(config, files_of(config.data))


@pytest.mark.parametrize("mark", [{"weight": 0}, {"train": False}, {"mask": True}, {"label": False}])
def test_a_marked_reply_is_context_and_no_completion(tmp_path, mark):
    chat = turns("2 + 2?", "5", "Again.", "4")
    marked = {"messages": [chat[0], chat[1] | mark, *chat[2:]]}
    rows, stats = read(tmp_path, "SFTTrainer", [PLAIN, marked])
    assert rows == [AS_COMPLETION, {"prompt": chat[:3], "completion": chat[3:]}]
    assert "Only its replies are trained on" in stats.notices[0]
    with pytest.raises(UsageError, match="completion_only_loss"):
        read(tmp_path, "SFTTrainer", [marked], args={"completion_only_loss": False})


@pytest.mark.parametrize("row", [PLAIN, AS_COMPLETION, {"prompt": "Hi", "completion": " there"}])
@pytest.mark.parametrize("mark", [{"label": False}, {"kto_tag": False}, {"weight": 0}, {"images": ["bird.jpg"]}])
def test_a_marked_row_is_dropped_with_a_reason_and_the_others_pass_as_they_are(tmp_path, row, mark):
    rows, stats = read(tmp_path, "SFTTrainer", [row | {"images": []}, row | mark])
    assert rows == [row]
    assert stats.dropped.total() == 1


def test_a_documents_label_is_a_class(tmp_path):
    reviews = [{"text": "Dull.", "label": 0}]
    assert read(tmp_path, "SFTTrainer", reviews)[0] == reviews
    reviews = [{"review": "Dull.", "label": 0}]
    assert read(tmp_path, "SFTTrainer", reviews, args={"dataset_text_field": "review"})[0] == reviews
    with pytest.raises(UsageError, match="the rows have no `review`"):
        read(tmp_path, "SFTTrainer", [PLAIN], args={"dataset_text_field": "review"})


@pytest.mark.parametrize(
    ("trainer", "row"), [("SFTTrainer", PLAIN), ("DPOTrainer", {"prompt": "Hi", "chosen": "Yes", "rejected": "No"})]
)
def test_a_system_column_reaches_the_prompt(tmp_path, trainer, row):
    [read_row], _ = read(tmp_path, trainer, [row | {"system": "Be brief."}])
    assert read_row["prompt"] == [{"role": "system", "content": "Be brief."}, *turns("Hi")]


def test_files_of_different_forms_are_given_one(tmp_path):
    others = [{"instruction": "Hi", "output": "Hello"}], [{"prompt": "Hi", "completion": "Hello"}], [AS_COMPLETION]
    assert read(tmp_path, "SFTTrainer", [PLAIN], *others)[0] == [AS_COMPLETION] * 4

    implicit = [{"chosen": turns("Hi", "Yes"), "rejected": turns("Hi", "No")}]
    pairs, _ = read(tmp_path, "DPOTrainer", implicit, [{"prompt": "Hi", "chosen": "Yes", "rejected": "No"}])
    assert pairs[0] == pairs[1]
    votes, _ = read(tmp_path, "KTOTrainer", implicit, [{"prompt": "Hi", "completion": "No", "label": False}])
    assert [vote["label"] for vote in votes] == [True, False, False]
    assert votes[1] == votes[2]

    with pytest.raises(UsageError, match=r"1\.jsonl has only `text`"):
        read(tmp_path, "SFTTrainer", [PLAIN], [{"text": "A document."}])


def test_rows_that_differ_in_form_and_in_template_variables_train_together(store, tmp_path):
    files = [PLAIN | {"prompt": "Hi"}], [AS_COMPLETION | {"chat_template_kwargs": {"mood": "calm"}}]
    assert run_here(recipe_on(tmp_path, "SFTTrainer", *files), store).stages["mine"].state == "done"


@pytest.mark.parametrize(
    ("trainer", "counts"),
    [("SFTTrainer", (3, 1)), ("DPOTrainer", (3, 1)), ("KTOTrainer", (6, 1)), ("RewardTrainer", (2, 0))],
)
def test_rows_over_the_trainers_max_length_are_counted(store, tmp_path, trainer, counts):
    long, reply = "far too long " * 20, "completion" if trainer == "SFTTrainer" else "chosen"
    short = {"prompt": "Hi", reply: " yes", "rejected": " no"}
    rows = [short, short, short | {reply: long}, *[short | {"prompt": long}] * 5]
    stage = run_here(recipe_on(tmp_path, trainer, rows, args={"max_length": 16}), store).stages["mine"]
    account = snapshot(store, "mine").manifest.details.account
    assert (account.kept, account.cut) == counts
    assert any("too long for `args.max_length`" in notice for notice in stage.notices)


@pytest.mark.parametrize("trainer", ["SFTTrainer", "DPOTrainer", "KTOTrainer", "RewardTrainer"])
def test_a_stage_whose_rows_are_all_too_long_says_so(store, tmp_path, trainer):
    row = {"prompt": "far too long " * 20, "completion": " a", "chosen": " a", "rejected": " b"}
    with pytest.raises(UsageError, match=r"No row is left.*max_length"):
        run_here(recipe_on(tmp_path, trainer, [row] * 4, args={"max_length": 16}), store)


def test_a_truncated_reply_is_not_taught_to_stop_there(tmp_path):
    cut = {"role": "assistant", "content": "Hel", "truncated": True}
    rows, stats = read(tmp_path, "SFTTrainer", [PLAIN, {"messages": [*turns("Hi"), cut]}])
    assert (rows, stats.dropped.total()) == ([PLAIN], 1)

    ranking = [
        {"prompt": "Hi", "responses": ["Yes", "No", "Hel"], "scores": [3, 2, 1], "finished": [True, True, False]}
    ]
    [pair], _ = read(tmp_path, "DPOTrainer", ranking)
    assert pair["rejected"] == [{"role": "assistant", "content": "No"}]
    assert len(read(tmp_path, "RewardTrainer", ranking)[0]) == 3
