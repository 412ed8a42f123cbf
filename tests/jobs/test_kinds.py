"""What a plan learns from the stages' kinds, which are all that `jobs/` knows of them."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import jobs
from jobs.plan.plan import make_plan
from pipeline.core.errors import Outage, UsageError
from stages import KINDS
from tests.support.small import recipe_of, small_recipe

REWARD = "def score(prompt, completion):\n    return 1.0\n"


def test_nothing_in_jobs_tests_for_a_stages_class_or_name():
    names = "|".join(KINDS)
    patterns = [
        r"isinstance\(.*Config\b",
        r"\.kind (==|!=|in|not in) ",
        rf'"({names})" (not )?in ',
        r'config\.product (==|!=) "(tokens|base|samples|rankings)"',
        rf"(from|import) stages\.({names}|own)\b",
    ]
    matches = [
        f"{path.name}: {line.strip()}"
        for path in Path(jobs.__file__).parent.rglob("*.py")
        for line in path.read_text().splitlines()
        if re.search("|".join(patterns), line)
    ]
    assert matches == []


def test_the_kinds_import_neither_torch_nor_ray():
    code = "import sys, stages; print(*{'torch', 'ray', 'transformers'} & sys.modules.keys())"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "\n"


def test_a_plan_warns_of_an_rl_key_that_has_no_effect(data, trained):
    penalised = "stages.ppo.unfinished_penalty=3"
    assert make_plan(small_recipe(data, penalised), trained).warnings == []
    [warning] = make_plan(small_recipe(data, penalised, "stages.ppo.unfinished=mask"), trained).warnings
    assert warning.startswith("`stages.ppo.unfinished_penalty` has no effect, as `unfinished: mask`")


def rewarded(data, folder, files):
    for name, code in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(code)
    return small_recipe(data, f"stages.ppo.reward={folder}/rules.py:score")


@pytest.mark.parametrize(
    ("files", "place"),
    [
        ({"rules.py": "import json, absent.inner\n" + REWARD}, "rules.py, line 1"),
        (
            {"rules.py": "def score(prompt, completion):\n    from absent import f\n    return f()\n"},
            "rules.py, line 2",
        ),
        ({"rules.py": "import near\n" + REWARD, "near.py": "import absent\n"}, "near.py, line 1"),
        (
            {
                "rules.py": "from lib import a\n" + REWARD,
                "lib/a.py": "from . import b\n",
                "lib/b.py": "import absent\n",
            },
            "lib/b.py, line 1",
        ),
    ],
)
def test_a_reward_that_imports_a_missing_module_is_refused_unless_it_is_submitted(
    data, trained, tmp_path, files, place
):
    recipe = rewarded(data, tmp_path, files)
    with pytest.raises(UsageError, match=rf"stages.ppo.reward: .* needs the module `absent` \({place}\)"):
        make_plan(recipe, trained)
    assert make_plan(recipe, trained, submitted=True).stages[-1].action == "run"


@pytest.mark.parametrize(
    "code",
    [
        "try:\n    import absent\nexcept ImportError:\n    pass\n",
        "if __name__ == '__main__':\n    import absent\n",
        "def other():\n    import near\n",
        "import sys\nsys.path.append('/opt/libraries')\nimport absent\n",
    ],
)
def test_an_import_that_may_not_run_or_may_yet_be_found_is_not_refused(data, trained, tmp_path, code):
    recipe = rewarded(data, tmp_path, {"rules.py": code + REWARD, "near.py": "import absent\n"})
    assert make_plan(recipe, trained).stages[-1].action == "run"


def test_a_filter_that_imports_a_missing_module_is_refused_unless_it_is_submitted(data, trained, tmp_path):
    (tmp_path / "rules.py").write_text("import absent\ndef keep(text):\n    return True\n")
    recipe = recipe_of(data, tokenize={"data": "corpus.jsonl", "filter": f"{tmp_path}/rules.py:keep"})
    with pytest.raises(UsageError, match="needs the module `absent`"):
        make_plan(recipe, trained)
    assert make_plan(recipe, trained, submitted=True).stages[0].action == "run"


def test_the_stages_of_one_published_model_share_a_miniature(data, trained, monkeypatch):
    checked = []
    monkeypatch.setattr("pipeline.planning.model_checks.FAMILIES", ())
    monkeypatch.setattr("pipeline.models.trainability.check_trainable", lambda spec: checked.append(spec.product))
    recipe = recipe_of(
        data,
        pretrain={"from": "small/pretrain", "corpus": "small/tokenize"},
        sft={"data": "sft.jsonl"},
        reward={"data": "rankings.jsonl"},
        ppo={"data": "prompts.jsonl"},
    )
    make_plan(recipe, trained)
    assert checked == ["chat", "reward"]


def test_the_starting_model_is_checked_even_if_the_data_is_unreachable(data, trained, monkeypatch):
    def unreachable(*_):
        raise Outage("The bucket does not answer.")

    def untrainable(spec):
        raise UsageError("It cannot be trained.")

    monkeypatch.setattr("jobs.plan.plan.pin_source", unreachable)
    recipe = recipe_of(data, sft={"from": "small/pretrain", "data": "sft.jsonl"})
    assert make_plan(recipe, trained, lenient=True).stages[0].unreachable_data

    monkeypatch.setattr("pipeline.planning.model_checks.FAMILIES", ())
    monkeypatch.setattr("pipeline.models.trainability.check_trainable", untrainable)
    with pytest.raises(UsageError, match=r"stages\.sft\.from: It cannot be trained"):
        make_plan(recipe, trained, lenient=True)
