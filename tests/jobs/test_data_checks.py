"""A plan refuses data of which most would be lost, and test sets that could match nothing."""

import json

import pytest

from jobs.plan.plan import make_plan
from jobs.submit.portable import portable
from pipeline.config.parser import parse_recipe
from pipeline.core.errors import UsageError
from pipeline.data.default_templates import DEFAULT_CHAT_TEMPLATE
from pipeline.data.sources import files_of
from pipeline.store import Store
from pipeline.store.digests import data_ref, pin_file
from stages import KINDS
from tests.support.corpus import settings
from tests.support.small import recipe_of, run_here, small_recipe, write_rows
from tests.support.stock import stock_model, turns
from tests.support.templates import TOOL_TURNS, TOOLS

PLAIN = {"messages": turns("where?", "in the forest")}
CALLING = {"messages": TOOL_TURNS, "tools": TOOLS}
LONG = {"messages": turns("where does it live? " * 200, "in the forest")}
QUESTION = json.dumps({"question": "Which gas do green plants take in from the air?"}) + "\n"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its template has no tools."""
    folder = tmp_path_factory.mktemp("model")
    stock_model(folder, max_position_embeddings=1024)
    return str(folder)


@pytest.fixture
def plan(model, tmp_path):
    def make(rows, earlier=None, **keys):
        stages = {"first": {"kind": "sft", "from": model, "data": "plain.jsonl"} | earlier} if earlier else {}
        write_rows(tmp_path / "plain.jsonl", [PLAIN])
        write_rows(tmp_path / "rows.jsonl", rows)
        stages["tuned"] = {"kind": "sft", "from": "first" if earlier else model, "data": "rows.jsonl"} | keys
        return make_plan(recipe_of(tmp_path, **stages), Store(tmp_path / "store"))

    return make


@pytest.mark.parametrize(
    ("rows", "keys", "complaint"),
    [
        ([CALLING] * 2 + [PLAIN], {}, r"dropped 2 \(the chat template leaves out the tools\)\s+Give .*`chat_template`"),
        ([PLAIN] * 600 + [CALLING] * 1200, {}, "estimated from 500 of the rows"),
        ([CALLING] * 2 + [PLAIN], {"earlier": {"steps": 1}}, "`chat_template`"),
        ([CALLING] * 2 + [PLAIN], {"kind": "grpo", "reward": "builtin:think_format"}, "`chat_template`"),
        ([LONG] * 2 + [PLAIN], {"max_length": 64}, "Raise `max_length`"),
        ([PLAIN | {"images": ["a.jpg"]}] * 2 + [PLAIN], {}, "images: null"),
    ],
)
def test_a_plan_fails_when_most_rows_would_be_dropped(plan, rows, keys, complaint):
    with pytest.raises(UsageError, match=f"(?s)stages.tuned.data: Most rows would be dropped.*{complaint}"):
        plan(rows, **keys)


@pytest.mark.parametrize(
    ("rows", "keys"),
    [
        ([CALLING, PLAIN], {}),
        ([CALLING] * 2 + [PLAIN], {"chat_template": DEFAULT_CHAT_TEMPLATE}),
        ([CALLING] * 2 + [PLAIN], {"earlier": {"chat_template": DEFAULT_CHAT_TEMPLATE}}),
        ([CALLING] * 2 + [PLAIN], {"max_bad_rows": 1}),
        ([PLAIN | {"label": False}] * 2 + [PLAIN], {}),
    ],
)
def test_a_plan_passes_with_the_remedy_or_when_the_rows_rule_themselves_out(plan, rows, keys):
    assert plan(rows, **keys).stages[-1].action == "run"


def test_a_stage_fails_if_most_rows_are_too_long_for_a_tokenizer_that_the_plan_did_not_have(data, fresh, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [LONG, LONG, PLAIN])
    with pytest.raises(UsageError, match=r"(?s)Most rows would be dropped.*`max_length`"):
        run_here(small_recipe(data, f"stages.sft.data={rows}").until("sft"), fresh())


@pytest.mark.parametrize(
    ("name", "content", "complaint"),
    [
        ("tests.jsonl", b"", "has no text of 8 words"),
        ("tests.csv", b"question,answer\n", "has no text of 8 words"),
        ("tests.jsonl", b'{"question": "Too short?"}', "has no text of 8 words"),
        ("tests.jsonl", (QUESTION * 200 + QUESTION[:-5]).encode(), "line 201: not JSON"),
        ("tests.json", QUESTION[:-5].encode(), "it is not JSON"),
        ("tests.txt", "Où est passé l'élève qui a répondu à la question?".encode("cp1252"), "not UTF-8"),
    ],
    ids=range(6),
)
def test_a_plan_refuses_a_test_set_that_is_malformed_or_could_match_nothing(data, tmp_path, name, content, complaint):
    (tmp_path / name).write_bytes(content)
    recipe = small_recipe(data, settings(data="corpus.jsonl", decontaminate=[str(tmp_path / name)]))
    with pytest.raises(UsageError, match=f"stages.tokenize.decontaminate: .*{name}.*{complaint}"):
        make_plan(recipe.until("tokenize"), Store(tmp_path / "store"))


def test_a_submitted_recipe_reads_the_same_splits(data, tmp_path):
    (folder := tmp_path / "clone").mkdir()
    for split in ("train", "test"):
        write_rows(folder / f"{split}.jsonl", [{"text": f"A {split} page that is long enough to be matched."}])
    block = settings(data=[str(folder), {"source": str(folder), "split": "test"}], decontaminate=str(folder))
    recipe = small_recipe(data, block, f"evaluate.text={folder}").until("pretrain")
    store = Store(tmp_path / "store")

    def files(recipe):
        sources = [source for stage in recipe.stages.values() for source in stage.data()]
        return [pin_file(file, store.root) for file in files_of(sources)]

    assert [file.name.rpartition("/")[2][:-6] for file in files(recipe)] == ["train", "test", "test", "train", "test"]
    submitted = parse_recipe(portable(make_plan(recipe, store), store, print), KINDS).until("pretrain")
    assert [data_ref(file).digest for file in files(submitted)] == [data_ref(file).digest for file in files(recipe)]
