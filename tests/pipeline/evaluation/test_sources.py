"""Each source of an evaluation has metrics of its own, under its name."""

import json

import pytest

import baton
from jobs.experiments.sweep import _criterion
from jobs.plan.plan import make_plan
from jobs.submit.portable import portable
from pipeline.config.evaluate_block import Evaluate
from pipeline.config.evaluation import Evaluation, evaluations_for
from pipeline.config.parser import parse_recipe
from pipeline.core.errors import GateFailed, UsageError
from pipeline.episodes.runner import EpisodeRunner
from pipeline.evaluation.results import PinnedEvaluation
from pipeline.store.results import stored_results
from stages import KINDS
from tests.support.command import here_json
from tests.support.small import history, recipe_of, run_here, small_recipe, snapshot, write_rows

TWO_TEXTS = "evaluate={text: [valid-text.jsonl, corpus.jsonl], limit: 3}"


def first_rows(path, count):
    return [json.loads(line) for line in path.read_text().splitlines()[:count]]


def names_of(folder, task, *sources):
    for source in sources:
        path = folder / (source if isinstance(source, str) else source["source"])
        path.parent.mkdir(exist_ok=True)
        path.touch()
    config = Evaluate.model_validate({task: list(sources)}, context={"folder": folder})
    return [source.name for source in getattr(config, task)]


@pytest.mark.parametrize(
    ("task", "model", "file", "options"),
    [
        ("text", "sft", "valid-text.jsonl", {}),
        ("last_word", "sft", "valid-text.jsonl", {}),
        ("chat", "sft", "sft.jsonl", {}),
        ("choices", "sft", None, {}),
        ("answers", "sft", "valid-answers.jsonl", {"samples": 2, "max_new_tokens": 4}),
        ("rankings", "reward", "valid-rankings.jsonl", {}),
        ("prompts", "ppo", "prompts.jsonl", {"max_new_tokens": 4}),
    ],
)
def test_each_source_has_the_metrics_that_it_has_alone(data, store, tmp_path, task, model, file, options):
    quiz = [{"query": f"What is {n}?", "choices": ["a fox", "red"], "gold": n % 2} for n in range(7)]
    rows = first_rows(data / file, 7) if file else quiz
    files = {"one": write_rows(tmp_path / "one.jsonl", rows[:2]), "two": write_rows(tmp_path / "two.jsonl", rows[2:])}

    def measure(sources):
        return baton.evaluate(f"small/{model}", store=store.root, progress=False, limit=4, **{task: sources}, **options)

    together = measure(list(files.values()))
    [result] = stored_results(store.root, snapshot(store, model).manifest.digest)
    assert result.account.kept == 2 + 4
    for name, path in files.items():
        alone = {metric.replace(".", f".{name}.", 1): value for metric, value in measure(path).items()}
        assert {metric: together[metric] for metric in alone} == pytest.approx(alone, rel=1e-4, abs=1e-4)
    assert len(together) == 3 * len(alone)

    pooled = [metric for metric in result.by_example if metric.count(".") == 1]
    assert pooled
    for metric in pooled:
        one, two = (result.by_example[metric.replace(".", f".{name}.")][0] for name in files)
        assert one + two == result.by_example[metric][0]


def test_repeated_flags_run_each_row_once_and_label_its_sample(data, store, tmp_path, monkeypatch):
    requests = []
    run = EpisodeRunner.run
    monkeypatch.setattr(EpisodeRunner, "run", lambda self, new: requests.extend(new) or run(self, new))
    flags = ["--prompts", data / "prompts.jsonl", "--prompts", data / "valid-answers.jsonl", "--limit", 2]
    here_json("eval", "small/sft", *flags, "--max-new-tokens", 2, "-o", tmp_path / "out.jsonl", store=store)
    sources = [sample["source"] for sample in first_rows(tmp_path / "out.jsonl", 9)]
    assert sources == ["prompts", "prompts", "valid-answers", "valid-answers"]
    assert len(requests) == 4


def test_a_source_with_nothing_to_measure_is_not_hidden_by_another(data, store, tmp_path):
    words = write_rows(tmp_path / "words.jsonl", [{"text": "word"}])
    with pytest.raises(UsageError, match=r"`last_word\.words`, from .*words\.jsonl: No row is left"):
        baton.evaluate("small/sft", store=store.root, last_word=[data / "valid-text.jsonl", words], limit=2)

    (tmp_path / "judge.py").write_text(
        "def score(prompt, completion):\n    return None if 'Skip' in str(prompt) else 1"
    )
    prompts = [data / "prompts.jsonl", write_rows(tmp_path / "odd.jsonl", [{"prompt": "Skip"}])]
    with pytest.raises(baton.BatonError, match=r"prompts\.odd\.reward"):
        baton.evaluate(
            "small/sft", store=store.root, prompts=prompts, judge=f"{tmp_path}/judge.py:score", max_new_tokens=1
        )


def test_default_names_differ_from_each_other_and_from_metrics(tmp_path):
    assert names_of(tmp_path, "text", "a/test.jsonl", "b/test.jsonl", "test_1.jsonl") == [
        "test_1",
        "test_2",
        "test_1_1",
    ]
    assert names_of(tmp_path, "text", "wiki.jsonl", {"source": "b.jsonl", "name": "wiki"}) == ["wiki_1", "wiki"]
    assert names_of(tmp_path, "prompts", "reward.jsonl", "rewards.jsonl") == ["reward_1", "rewards_1"]


@pytest.mark.parametrize(
    ("names", "message"),
    [(["a", "a"], "two sources have the name `a`"), (["accuracy"], "name of a metric"), (["a.b"], "pattern")],
)
def test_a_given_name_that_is_taken_or_has_a_dot_is_refused(tmp_path, names, message):
    with pytest.raises(ValueError, match=message):
        names_of(tmp_path, "choices", *({"source": "quiz.jsonl", "name": name} for name in names))


def test_names_survive_an_upload(data, store):
    recipe = small_recipe(data, TWO_TEXTS, "stages.pretrain.require=text.corpus.perplexity < 9").until("pretrain")
    submitted = parse_recipe(portable(make_plan(recipe, store), store, print), KINDS)
    assert submitted.stages["pretrain"].evaluations[0].source_names == ["valid-text", "corpus"]


def test_a_gate_on_an_unknown_or_ambiguous_source_is_refused(data):
    with pytest.raises(UsageError, match=r"reports `text\.corpse\.perplexity`.*text\.corpus\.perplexity"):
        small_recipe(data, TWO_TEXTS, "stages.sft.require=text.corpse.perplexity < 9")
    chat = {"kind": "sft", "from": "any/model", "data": "sft.jsonl"}
    later = {"data": "sft.jsonl", "require": "chat.loss < chat.chat.loss"}
    named = "{source: sft.jsonl, name: chat}"
    [gate] = recipe_of(data, f"evaluate.chat={named}", chat=chat, sft=later).stages["sft"].gates
    assert gate.other == "chat.chat.loss"
    with pytest.raises(UsageError, match="Give the source another `name`"):
        recipe_of(data, f"evaluate.chat=[{named}, sft.jsonl]", chat=chat, sft=later)


def test_a_lone_source_answers_to_its_name_and_is_reported_once(data):
    metric = "text.general.bits_per_byte"
    gates = f"[{metric} no worse than the start, start.{metric} < 2 * pretrain.{metric}]"
    overrides = f"stages.sft.require={gates}", f"stages.sft.best={metric}"
    recipe = small_recipe(data, "evaluate.text={source: valid-text.jsonl, name: general}", *overrides)
    stage = recipe.stages["sft"]
    pooled = "text.bits_per_byte"
    expected = [(pooled, f"start.{pooled}"), (f"start.{pooled}", f"pretrain.{pooled}")]
    assert [(gate.metric, gate.other) for gate in stage.gates] == expected
    assert stage.best.metric == pooled
    assert _criterion(f"sft.{metric}", recipe).metric == f"sft.{pooled}"
    assert metric not in stage.metrics()


def test_a_gate_and_best_go_by_one_source_and_forgetting_it_fails(data, store, tmp_path):
    domain = write_rows(tmp_path / "domain.jsonl", [{"text": f"QZ {n} XJ " * 9} for n in range(300)])
    general = {"source": "valid-text.jsonl", "name": "general"}
    stages = {
        "tokenize": {"data": str(domain), "tokenizer": "small/pretrain"},
        "more": {"kind": "pretrain", "from": "small/pretrain", "steps": 8, "batch_size": 4, "lr": 0.03},
    }
    stages["more"] |= {
        "evaluate": {"text": [str(domain), general], "limit": 8, "every": 4},
        "best": "text.domain.bits_per_byte",
        "require": ["text.domain.bits_per_byte no worse than the start", "text.bits_per_byte no worse than the start"],
    }
    with pytest.raises(GateFailed, match=r"valid-text\.jsonl") as failure:
        run_here(recipe_of(data, **stages), store)
    assert "domain" not in str(failure.value)
    assert [step["step"] for step in history(store, "more") if "text.general.perplexity" in step] == [4, 8]


@pytest.mark.parametrize(("best", "is_cached"), [("text.a.perplexity", False), ("text.perplexity", True)])
def test_swapping_names_retrains_only_if_best_goes_by_one(data, store, best, is_cached):
    def recipe(first, second):
        text = f"evaluate.text=[{{source: valid-text.jsonl, name: {first}}}, {{source: corpus.jsonl, name: {second}}}]"
        return small_recipe(data, text, "evaluate.limit=2", f"stages.pretrain.best={best}").until("pretrain")

    run_here(recipe("a", "b"), store)
    assert bool(make_plan(recipe("b", "a"), store).stages[-1].artifact) == is_cached


def test_only_a_result_of_several_sources_has_names_in_its_key(data, store):
    def pin(*names):
        config = Evaluate.model_validate({"text": [{"source": str(data / "corpus.jsonl"), "name": n} for n in names]})
        return PinnedEvaluation.of(*evaluations_for("base", config), store, {})

    assert pin("a").key == pin("b").key == pin("a").identity
    assert len({pin("a", "b").key, pin("b", "a").key, pin("a", "b").identity}) == 3


@pytest.mark.parametrize(("limit", "is_sound"), [(3, False), (1000, True)])
def test_a_best_step_that_a_shared_limit_chose_is_not_reused(data, store, monkeypatch, limit, is_sound):
    evaluate = f"evaluate={{text: [valid-text.jsonl, valid-text.jsonl], limit: {limit}, every: 6}}"
    recipe = small_recipe(data, evaluate, "stages.pretrain.best=text.bits_per_byte").until("pretrain")
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(Evaluation, "source_names", [])
        run_here(recipe, store)
    if is_sound:
        assert make_plan(recipe, store).stages[-1].artifact
        return
    assert "chosen on the first 3 rows of `text`" in make_plan(recipe, store).stages[-1].blocker
    run_here(recipe, store, upgrade=True)
    assert make_plan(recipe, store).stages[-1].action == "skip"


def test_a_file_with_two_names_is_decontaminated_against_once(data):
    renamed = "stages.sft.evaluate.text={source: valid-text.jsonl, name: other}"
    recipe = small_recipe(data, "evaluate.text=valid-text.jsonl", renamed, "stages.tokenize.decontaminate=true")
    assert len(recipe.stages["tokenize"].test_sets["text"]) == 1
