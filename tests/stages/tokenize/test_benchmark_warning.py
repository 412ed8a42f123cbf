from jobs.plan.plan import make_plan
from pipeline.store import Store
from tests.support.small import recipe_of, write_rows


def test_the_plan_warns_that_decontamination_does_not_cover_benchmarks(data, tmp_path):
    write_rows(tmp_path / "held.jsonl", [{"text": " ".join(f"word{index}" for index in range(20))}])
    (tmp_path / "quiz.yaml").write_text("task: quiz\ndataset_path: json\ntest_split: train\ndoc_to_text: q\n")
    tokenize = {"data": str(data / "corpus.jsonl"), "vocab_size": 300, "decontaminate": True}
    evaluate = {"text": "held.jsonl", "benchmarks": ["quiz.yaml"]}
    pretrain = {"model": {"layers": 1, "width": 32, "context": 32}, "steps": 1, "evaluate": evaluate}
    plan = make_plan(recipe_of(tmp_path, tokenize=tokenize, pretrain=pretrain), Store(tmp_path / "store"))
    assert any("does not cover the benchmarks quiz" in warning for warning in plan.warnings)
