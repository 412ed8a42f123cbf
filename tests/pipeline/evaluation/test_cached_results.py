"""When a cached result is reused, and what the model card says of it."""

from dataclasses import replace

import pytest

from pipeline.config.evaluate_block import Evaluate
from pipeline.config.evaluation import evaluations_for
from pipeline.data import layouts
from pipeline.data.stats import DataStats
from pipeline.evaluation import results
from pipeline.evaluation.results import PinnedEvaluation, pin_evaluations
from pipeline.store import Store
from pipeline.store.inputs import Builtin, Judge
from pipeline.store.results import EvalResult, result_path
from tests.support.command import here, here_json
from tests.support.small import recipe_of, write_rows

MODEL = "0" * 32
QUESTION = {"question": "How many?", "answer": "7"}
JUDGE = Judge("judge:kind", "any", "Be fair.", "http://localhost:1/v1", "KEY", 1)


@pytest.fixture
def empty(tmp_path):
    return Store(tmp_path / "store")


@pytest.fixture
def pin(tmp_path, empty):
    def pinned(name, rows=(QUESTION,), judge=None, precision=None):
        data = "arc_easy" if name == "benchmarks" else str(write_rows(tmp_path / "rows.jsonl", rows))
        [evaluation] = evaluations_for("chat", Evaluate.model_validate({name: data}), judge and {"judge": "judge"})
        return PinnedEvaluation.of(evaluation, empty, {"judge": judge}, precision)

    return pinned


@pytest.fixture(autouse=True)
def gpus(monkeypatch):
    """This machine's GPUs. There are none, unless a test adds some."""
    present = []
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(results, "local_gpus", lambda: present)
    return present


def measured(pinned, store, precision="float32", on_gpu=False):
    pinned.save(EvalResult(metrics={"any": 1}, precision=precision, on_gpu=on_gpu), store, MODEL)
    assert pinned.cached_result(store, MODEL)


@pytest.mark.parametrize(
    ("name", "judge", "changed", "is_stale"),
    [
        ("answers", None, "grader", True),
        ("answers", None, "math_verify", True),
        ("prompts", Builtin("exact"), "grader", True),
        ("benchmarks", None, "lm_eval", True),
        ("chat", None, "grader", False),
        ("answers", None, "lm_eval", False),
    ],
)
def test_a_result_is_stale_once_what_scored_it_has_changed(pin, empty, monkeypatch, name, judge, changed, is_stale):
    before = pin(name, judge=judge)
    measured(before, empty)
    installed = results.version
    monkeypatch.setattr(results, "GRADER_REVISION", results.GRADER_REVISION + (changed == "grader"))
    monkeypatch.setattr(results, "version", lambda package: "99" if package == changed else installed(package))
    after = pin(name, judge=judge)
    assert (after.cached_result(empty, MODEL) is None) == is_stale
    assert after.identity == before.identity  # So a stage with `best` is not trained again.


def test_a_result_is_not_reused_under_another_precision_or_judge(pin, empty):
    measured(pin("prompts", judge=JUDGE), empty)
    assert not pin("prompts", judge=JUDGE, precision="bf16").cached_result(empty, MODEL)
    assert not pin("prompts", judge=replace(JUDGE, url="http://localhost:2/v1")).cached_result(empty, MODEL)


def test_a_stage_is_evaluated_in_the_precision_of_its_resources(tmp_path, empty):
    path = str(write_rows(tmp_path / "rows.jsonl", [QUESTION]))

    def pinned(device, precision):
        overrides = f"resources.device={device}", f"resources.precision={precision}"
        recipe = recipe_of(tmp_path, *overrides, sft={"from": "a/b", "data": path, "evaluate": {"chat": path}})
        return pin_evaluations(recipe.stages["sft"], empty, {})[0]

    measured(pinned("gpu", "null"), empty, "bfloat16")
    assert not pinned("gpu", "fp32").cached_result(empty, MODEL)
    assert not pinned("cpu", "null").cached_result(empty, MODEL)
    measured(pinned("cpu", "fp32"), empty)
    assert pinned("cpu", "bf16").cached_result(empty, MODEL)
    assert not pinned("gpu", "null").cached_result(empty, MODEL)


@pytest.mark.parametrize("precision", ["null", "bf16"])
def test_a_stage_that_was_evaluated_on_a_cpu_is_evaluated_again_on_a_gpu(tmp_path, empty, gpus, precision):
    path = str(write_rows(tmp_path / "rows.jsonl", [QUESTION]))
    sft = {"from": "a/b", "data": path, "evaluate": {"chat": path}}
    stage = recipe_of(tmp_path, "resources.device=null", f"resources.precision={precision}", sft=sft).stages["sft"]
    measured(pin_evaluations(stage, empty, {})[0], empty)
    gpus.append("H100")
    assert not pin_evaluations(stage, empty, {})[0].cached_result(empty, MODEL)


def test_the_default_precision_of_a_cpu_and_a_gpu_are_not_mixed(pin, empty, gpus, monkeypatch):
    measured(pin("chat"), empty)
    gpus.append("H100")
    assert not pin("chat").cached_result(empty, MODEL)
    measured(pin("chat"), empty, "bfloat16", on_gpu=True)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert not pin("chat").cached_result(empty, MODEL)


def test_a_gpu_without_bf16_reuses_its_own_result(pin, empty, gpus):
    gpus.append("T4")
    measured(pin("chat"), empty, "float32", on_gpu=True)
    assert pin("chat").cached_result(empty, MODEL)


def test_a_corrected_reader_makes_a_result_stale_only_if_it_gives_other_rows(pin, empty, monkeypatch):
    measured(pin("answers"), empty)
    monkeypatch.setattr(results, "readers_digest", lambda: "newer")
    assert pin("answers").cached_result(empty, MODEL)
    parse = layouts.chat.question
    monkeypatch.setitem(layouts._PARSERS, "answers", lambda *row: (replace(q, answer="8") for q in parse(*row)))
    assert not pin("answers").cached_result(empty, MODEL)


@pytest.mark.parametrize(
    ("row", "records", "is_reused"),
    [(QUESTION, 1, True), (QUESTION, 2, False), (QUESTION | {"reasoning": "Count them."}, 1, False)],
)
def test_an_early_releases_result_is_reused_only_for_plain_rows(pin, empty, row, records, is_reused):
    pinned = pin("chat", [row])
    early = EvalResult(metrics={"chat.loss": 1}, account=DataStats(records, records).stored())
    early.replace(result_path(empty.root, MODEL, pinned.identity))
    assert bool(pinned.cached_result(empty, MODEL)) == is_reused


def test_an_edit_to_a_harness_tasks_code_changes_its_key(tmp_path, empty):
    (tmp_path / "quiz.yaml").write_text("include: _shared_yaml\ntask: quiz\n")
    (tmp_path / "_shared_yaml").write_text("process_results: !function scoring.score\n")
    [evaluation] = evaluations_for("chat", Evaluate.model_validate({"benchmarks": str(tmp_path / "quiz.yaml")}))
    keys = set()
    for score in (0, 1):
        (tmp_path / "scoring.py").write_text(f"def score(doc, results):\n    return {{'acc': {score}}}\n")
        keys.add(PinnedEvaluation.of(evaluation, empty, {}).key)
    assert len(keys) == 2


def test_the_card_shows_each_figure_with_its_data_and_limit(store, tmp_path):
    easy = write_rows(tmp_path / "easy.jsonl", [QUESTION] * 3)
    hard = write_rows(tmp_path / "hard.jsonl", [{"question": "Where?", "answer": "In the forest."}] * 3)
    losses = [
        here_json("eval", "small/sft", "--chat", *arguments, store=store)["chat.loss"]
        for arguments in ([easy], [hard, "--limit", 2])
    ]
    here("export", "small/sft", tmp_path / "out", store=store)
    card = (tmp_path / "out/README.md").read_text()
    before, first, second = card.partition("### sft")[2].split("- data:")
    assert "chat.loss" not in before
    assert all(part in first for part in ("name: easy.jsonl", "rows: 3", f"chat.loss: {losses[0]}"))
    assert all(part in second for part in ("name: hard.jsonl", "limit: 2", f"chat.loss: {losses[1]}"))
    assert str(tmp_path) not in card
