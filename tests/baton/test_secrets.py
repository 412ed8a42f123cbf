"""A secret is planted in each way that one can enter. Then all that Baton printed and wrote is searched for it."""

import os
import stat
from pathlib import Path
from types import SimpleNamespace

import pytest

from jobs.plan.plan import make_plan
from jobs.plan.recipes import plan_rerun
from jobs.submit.submission import Submission, submit_job
from pipeline.core.errors import UsageError
from pipeline.io.paths import RemotePath
from pipeline.store.manifest import Manifest, Origin
from pipeline.store.runs import Run, RunHeader
from tests.support.command import baton, here
from tests.support.servers import Web, serving
from tests.support.small import begin_job, recipe_of, run_here, snapshot, write_rows

PLANTED = "pl4nted"  # In every secret.
OWN_STAGE = """
from baton import Stage

class Mine(Stage):
    api_key: str = ""
    headers: dict[str, str] = {}
    endpoint: str = ""

    def conversations(self, row):
        assert self.api_key.startswith("own-")
        return [row.messages]

    def loss(self, row, logprobs, reference):
        return -logprobs[0].mean()
"""


@pytest.fixture
def recipe(data, tmp_path):
    """Makes a recipe whose secrets all end in `suffix`."""
    (tmp_path / "mine.py").write_text(OWN_STAGE)
    with serving(Web, {"sft.jsonl": (data / "sft.jsonl").read_bytes()}) as server:

        def make(suffix="1"):
            secret = PLANTED + suffix
            url = server.url.replace("://", f"://me:pw-{secret}@") + f"/sft.jsonl?X-Amz-Signature=sig-{secret}"
            own = {"kind": "mine.py:Mine", "from": "small/sft", "data": url, "steps": 1, "batch_size": 2}
            own |= {"api_key": f"own-{secret}", "headers": {"Authorization": f"Bearer {secret}"}, "endpoint": url}
            args = {"max_steps": 2, "model_init_kwargs": {"token": f"hf_{secret}"}}
            trl = {"kind": "trl", "trainer": "SFTTrainer", "from": "own", "data": url, "args": args}
            return recipe_of(tmp_path, own=own, trl=trl | {"checkpoint_every": 1})

        yield make


def leaks(folder):
    """The files that others can read, and that have a secret in their name or content."""
    files = (path for path in folder.rglob("*") if path.is_file())
    shared = (path for path in files if path.stat().st_mode & (stat.S_IRGRP | stat.S_IROTH))
    return [path for path in shared if PLANTED.encode() in bytes(path) + path.read_bytes()]


def shown(store, folder):
    """What the commands that read the store print. Their files go to `folder`."""
    commands = [("show", "small/trl"), ("diff", "small/own", "small/trl"), ("status", "small"), ("ls",)]
    commands += [(*command, "--json") for command in commands]
    commands += [("export", "small/trl", folder / "model"), ("export", "small/trl@1", folder / "checkpoint")]
    commands += [("report", "small", "-o", folder / "report.html", "--samples", 0)]
    return "".join(here(*command, store=store).output for command in commands)


def test_no_secret_is_shown_or_stored_and_rotating_them_retrains_nothing(recipe, store, tmp_path):
    planned = here("plan", write_rows(tmp_path / "recipe.yaml", [recipe().document]), "--json", store=store).output
    (tmp_path / "recipe.yaml").unlink()
    run_here(recipe(), store)
    assert PLANTED not in planned + shown(store, tmp_path)
    assert leaks(tmp_path) == []
    assert plan_rerun(store.latest_run("small"), [], None, store).recipe.document == recipe().document
    assert [stage.action for stage in make_plan(recipe("2"), store).stages] == ["skip", "skip"]


def test_an_earlier_releases_records_stay_cached_and_show_no_secret(recipe, store, tmp_path, monkeypatch):
    def create_whole(manifest, path):
        origin = manifest.origin.model_copy(update={"settings": manifest.origin.settings | {"token": PLANTED}})
        details = manifest.details.model_copy(update={"settings": origin.settings})
        return super(Manifest, manifest.model_copy(update={"origin": origin, "details": details})).create(path)

    with monkeypatch.context() as earlier:
        earlier.setattr(Origin, "without_credentials", lambda origin: origin)
        earlier.setattr(RunHeader, "redacted", lambda header: header)
        earlier.setattr(Manifest, "create", create_whole)
        run_here(recipe(), store)
    assert {snapshot(store, "trl").location, store.latest_run("small").root / "run.json"} <= set(leaks(store.root))
    (out := tmp_path / "out").mkdir()
    assert PLANTED not in shown(store, out)
    assert leaks(out) == []
    assert [stage.action for stage in plan_rerun(store.latest_run("small"), [], None, store).stages] == ["skip", "skip"]


def test_a_teammate_sees_the_run_and_must_give_the_secrets_to_resume_it(data, store):
    key = "stages.kto.args.model_init_kwargs.token"
    kto = {"kind": "trl", "trainer": "KTOTrainer", "from": "small/sft", "data": "rankings.jsonl"}
    run = begin_job(recipe_of(data, f"{key}={PLANTED}", kto=kto), store).run
    (run.root / "private.json").unlink()
    assert run.status().stages["kto"].state == "pending"
    with pytest.raises(UsageError, match=f"secrets in {key}. Give each again"):
        plan_rerun(run, [], None, store)
    assert plan_rerun(run, [f"{key}=mine"], None, store).stages[0].action == "run"


def test_a_bucket_gets_no_secret_from_a_run_or_a_submission(bucket, monkeypatch):
    document = {"name": "mine", "stages": {"sft": {"data": f"https://host/a.jsonl?sig={PLANTED}"}}}
    run = Run.begin(bucket.root / "runs" / "mine", RunHeader(recipe=document, stages=["sft"]))
    assert run.recipe_with_secrets() == document

    sent = []
    job = submit_job(Submission(recipe=document), SimpleNamespace(submit=lambda *job: sent.extend(job)), bucket)
    stored = b"".join(RemotePath(name).read_bytes() for name in bucket.root.sizes())
    assert PLANTED not in stored.decode() + str(sent)
    assert leaks(Path(os.environ["BATON_CACHE"])) == []
    for name, value in sent[-1].items():
        monkeypatch.setenv(name, value)
    assert Submission.find(job, bucket).recipe == document


@pytest.mark.parametrize(
    "override",
    [
        f"stages.sft.data.api_key={PLANTED}",
        f"stages.sft={{hub_token: {PLANTED}, ",
        f"stages.sft.steps=https://me:{PLANTED}@host",
        f"judges.mine={{url: 'http://me:{PLANTED}@host/v1', model: [https://host?key={PLANTED}]}}",
    ],
)
def test_an_error_does_not_quote_a_secret(data, override, monkeypatch):
    monkeypatch.setattr("pipeline.core.secrets._remembered", set())
    with pytest.raises(UsageError) as raised:
        recipe_of(data, override, sft={"from": "small/sft", "data": "sft.jsonl", "steps": "many"})
    assert PLANTED not in str(raised.value)


def test_the_command_line_parser_does_not_quote_a_secret():
    done = baton("ls", "one", "two", f"stages.mine.api_key={PLANTED}", status=2)
    assert "stages.mine.api_key=***" in done.stderr
