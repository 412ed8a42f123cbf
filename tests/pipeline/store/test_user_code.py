"""A user's code as a project: what it may import and read, what is fingerprinted, and what is uploaded."""

import asyncio
import shutil
import sys
from pathlib import Path

import pytest

from jobs.plan.plan import make_plan
from jobs.plan.recipes import plan_document
from jobs.submit.portable import portable
from pipeline.core.errors import InputChanged, UsageError
from pipeline.data.rows import Prompt
from pipeline.rewards.functions import PythonReward
from pipeline.store import Store
from pipeline.store.inputs import find_input
from tests.support.small import checksums, recipe_of, run_here, snapshot, write_rows
from tests.support.stock import turns

HEADER = "import glob, importlib, os, sys\nfrom pathlib import Path\nHERE = Path(__file__).parent\n"
UNRELATED = {"notes.txt": "A note.", "other.py": "x = 1", "data/train.jsonl": "{}", ".env": "KEY=1"}


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def reward(body, top=""):
    return f"{HEADER}{top}\ndef score(prompt, completion):\n    {body}\n"


class Project:
    def __init__(self, folder, store):
        self.folder, self.store, self.name = folder, store, f"{folder}/rules.py:score"

    def write(self, files):
        write(self.folder, files)

    def digest(self):
        return find_input(self.name, self.store).input_ref(self.store).digest

    def load(self):
        function = PythonReward(find_input(self.name, self.store))
        return lambda completion="sv": function([(Prompt(turns("Hi")), completion)])[0]

    def submit(self, data):
        """Upload it, and delete the original."""
        recipe = recipe_of(data, tokenize={"data": "corpus.jsonl"}, pretrain={"steps": 1}, grpo=self._grpo())
        [self.name] = portable(make_plan(recipe, self.store), self.store, print)["stages"]["grpo"]["reward"]
        shutil.rmtree(self.folder.parent)

    def _grpo(self):
        return {"from": "pretrain", "data": "prompts.jsonl", "reward": self.name}


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    folder = tmp_path / "repo" / "mine"
    write(folder, UNRELATED)
    return Project(folder, Store(tmp_path / "store"))


# Each reward returns the number in the last of its files.
DEPENDENCIES = {
    "neighbour": (reward("return utils.N", "import utils"), {"utils.py": "N = 1"}),
    "import in a function": (reward("from utils import N; return N"), {"utils.py": "N = 1"}),
    "relative import": (reward("return N", "from .utils import N"), {"utils.py": "N = 1"}),
    "subpackage": (
        reward("return lib.deep.a.N", "import lib.deep.a"),
        {"lib/__init__.py": "", "lib/deep/a.py": "from ..b import N", "lib/b.py": "N = 1"},
    ),
    "own package": (reward("return N", "from mine.utils import N"), {"__init__.py": "", "utils.py": "N = 1"}),
    "parent package": (reward("return N", "from ..common import N"), {"../common.py": "N = 1"}),
    "import path": (reward("import up; return up.N", "sys.path.insert(0, str(HERE.parent))"), {"../up.py": "N = 1"}),
    "name of Baton's": (
        reward("return N", "from configs.a import N\nimport baton"),
        {"configs/a.py": "from pipeline import N", "pipeline.py": "N = 1"},
    ),
    "computed import": (reward("return importlib.import_module(completion).N"), {"sv.py": "N = 1"}),
    "read at import": (reward("return N", "N = int((HERE / 'n.txt').read_text())"), {"n.txt": "1"}),
    "bare name": (reward("return int(open('n.txt').read())"), {"n.txt": "1"}),
    "bare name, async": (f"{HEADER}async def score(prompt, reply): return int(open('n').read())", {"n": "1"}),
    "read by a neighbour": (
        reward("return n()", "from lib.a import n"),
        {
            "lib/a.py": "import os\ndef n(): return int(open(os.path.join(os.path.dirname(__file__), 'n')).read())",
            "lib/n": "1",
        },
    ),
    "through a variable": (reward("return int((DATA / 'n').read_text())", "DATA = HERE / 'data'"), {"data/n": "1"}),
    "above the folder": (reward("return int((HERE.parent / 'n.txt').read_text())"), {"../n.txt": "1"}),
    "computed name": (reward("return int((HERE / f'{completion}.txt').read_text())"), {"sv.txt": "1"}),
    "name from a row": (reward("return int((HERE / completion).read_text())"), {"sv": "1"}),
    "package resource": (
        reward("return int(files(lib).joinpath('n').read_text())", "import lib\nfrom importlib.resources import files"),
        {"lib/__init__.py": "", "lib/n": "1"},
    ),
    "glob": (reward("return sum(int(p.read_text()) for p in HERE.glob('*.list'))"), {"a.list": "1"}),
    "script": (
        reward("return int(subprocess.check_output([sys.executable, '-B', 'check.py']))", "import subprocess"),
        {"check.py": "import n; print(n.N)", "n.py": "N = 1"},
    ),
    "script by module": (
        reward("return int(os.popen(f'{sys.executable} -B -m check').read())"),
        {"check.py": "import n; print(n.N)", "n.py": "N = 1"},
    ),
    "pickled class": (
        reward("return pickle.loads(b'cfeatures\\nN\\n.')", "import pickle, features"),
        {"features.py": "N = 1"},
    ),
    "subprocess": (reward("return int(os.popen('cat ' + str(HERE / 'model') + '/*').read())"), {"model/n": "1"}),
}


@pytest.mark.parametrize(("source", "files"), DEPENDENCIES.values(), ids=DEPENDENCIES)
def test_only_an_edit_to_what_the_code_uses_changes_its_digest(project, source, files):
    project.write({"rules.py": source} | files)
    before, directory = project.digest(), Path.cwd()
    assert project.load()() == 1
    assert Path.cwd() == directory
    project.write({name: text + "1" for name, text in UNRELATED.items()} | {"README.md": "New."})
    assert project.digest() == before

    *_, (name, text) = files.items()
    project.write({name: text + "2"})
    assert project.digest() != before
    assert project.load()() == 12
    project.write({name: text})
    assert project.digest() == before


@pytest.mark.parametrize(("source", "files"), DEPENDENCIES.values(), ids=DEPENDENCIES)
def test_what_the_code_uses_is_uploaded_though_it_has_never_run(project, data, source, files):
    project.write({"rules.py": source} | files)
    before = project.digest()
    project.submit(data)
    assert project.digest() == before
    assert project.load()() == 1
    assert not [path for path in project.store.root.rglob("*") if path.name in (".env", "train.jsonl")]


@pytest.mark.slow
def test_a_project_runs_from_object_storage(project, data, bucket):
    source, files = DEPENDENCIES["read by a neighbour"]
    project.store = bucket
    project.write({"rules.py": source + "from ..common import N"} | files | {"../common.py": "N = 1"})
    before = project.digest()
    project.submit(data)
    assert (project.digest(), project.load()()) == (before, 1)


def test_secrets_environments_and_stores_in_its_folder_are_left_out(project, data):
    project.store = Store(project.folder / "lib" / "store")
    left_out = {"lib/env/pyvenv.cfg": "", "lib/env/a.py": "", "lib/store/a": "", "lib/.env": "", "secrets.yaml": ""}
    body = "return len(open('.env').read()) + len(os.listdir(HERE / 'lib')) + (HERE / completion).exists()"
    project.write({"rules.py": reward(body), "lib/words": ""} | left_out)
    before = project.digest()
    project.load()()
    project.write(dict.fromkeys([*left_out, ".env"], "changed"))
    assert project.digest() == before
    uploaded = find_input(project.name, project.store).files.to_upload()
    assert {path.name for path in uploaded} == {"rules.py", "words", "notes.txt", "other.py"}


@pytest.mark.parametrize("exists", [False, True])
@pytest.mark.parametrize(
    "body",
    [
        "print(completion, file=open(HERE / 'calls.log', 'a'))",
        "os.system(f'echo {completion} >> calls.log')",
        "log = lambda path: Path(path).write_text(completion); log('calls.log')",
        "(p := HERE / 'calls.log').touch(); p.write_text(p.read_text() + completion); p.read_text()",
    ],
)
def test_a_file_that_the_code_writes_is_no_input(project, body, exists):
    project.write({"rules.py": reward(body)} | ({"calls.log": "Earlier."} if exists else {}))
    before = project.digest()
    for completion in ("a", "b"):
        project.load()(completion)
        assert project.digest() == before
    assert (project.folder / "calls.log").read_text().strip().endswith("b")


@pytest.mark.parametrize(
    "body",
    [
        "return (HERE / f'{completion}.txt').exists()",
        "return len(os.listdir(HERE))",
        "try: return len(open(completion + '.txt').read())\n    except OSError: return 0",
    ],
)
def test_a_file_that_the_code_looked_for_in_vain_counts_once_it_exists(project, body):
    project.write({"rules.py": reward(body)})
    before = project.digest()
    project.load()()
    project.write({"sv.txt": "1"})
    assert project.digest() != before


def test_a_file_elsewhere_counts_once_the_code_has_opened_it(project, tmp_path):
    write(tmp_path, {"n": "1"})
    project.write({"rules.py": reward("return int((HERE / completion).read_text())")})
    before = project.digest()
    project.load()(f"{tmp_path}/n")
    assert project.digest() == before
    write(tmp_path, {"n": "2"})
    assert project.digest() != before
    assert tmp_path / "n" not in find_input(project.name, project.store).files.to_upload()


LISTER = "class Lists:\n    def __init__(self, folder): self.count = len(os.listdir(folder))"
TEMPLATE = "jinja2.Environment(loader=jinja2.FileSystemLoader('{root}/lists')).get_template('a.txt').render()"


@pytest.mark.parametrize(
    ("expression", "edited"),
    [
        ("open('../lists/answer_key.txt').read()", "answer_key.txt"),
        (TEMPLATE, "a.txt"),
        ("len('{root}/lists')", "weights.bin"),
        ("numpy.loadtxt(open('where').read())", "a.txt"),
        ("Lists(open('where').read()[:-6]).count", "new.txt"),
        ("len(glob.glob('{root}/lists/*.txt'))", "new.txt"),
    ],
)
def test_an_edit_in_a_folder_beside_the_project_changes_its_digest(project, expression, edited):
    root = project.folder.parent
    model = {"config.json": "{}", "weights.bin": "1"} if edited == "weights.bin" else {}
    write(root / "lists", {"a.txt": "1", "answer_key.txt": "1"} | model)
    source = reward(f"return float({expression.format(root=root)})", f"import jinja2, numpy\n{LISTER}")
    project.write({"rules.py": source, "where": "../lists/a.txt"})
    before = project.digest()
    project.load()()
    assert project.digest() == before
    write(root / "lists", {edited: "2"})
    assert project.digest() != before
    assert root / "lists/answer_key.txt" not in find_input(project.name, project.store).files.to_upload()


def test_a_folder_that_the_code_lists_and_writes_to_is_no_input(project):
    body = "log = lambda folder: open(f'{folder}/{len(os.listdir(folder))}', 'w').close(); log(completion)"
    project.write({"rules.py": reward(body), "sv/first": ""})
    before = project.digest()
    for _ in range(2):
        project.load()()
        assert project.digest() == before


def test_two_projects_each_have_their_own_utils(project, tmp_path):
    other = Project(tmp_path / "other", project.store)
    for number, each in enumerate((project, other)):
        each.write({"rules.py": reward("import utils; return utils.N"), "utils.py": f"N = {number}"})
    assert [function() for function in (project.load(), other.load())] == [0, 1]
    assert "utils" not in sys.modules


def test_async_functions_of_two_projects_each_read_their_own_folder(project, tmp_path):
    source = "import asyncio\nasync def score(a, b):\n    await asyncio.sleep(0)\n    return open('n').read()"
    functions = []
    for number, each in enumerate((project, Project(tmp_path / "other", project.store))):
        each.write({"rules.py": source, "n": str(number)})
        functions.append(PythonReward(find_input(each.name, each.store)).function)

    async def as_trl_calls_them():
        return await asyncio.gather(*(function("", "") for function in functions))

    assert asyncio.run(as_trl_calls_them()) == ["0", "1"]


def test_a_file_named_after_a_library_imports_the_library(project):
    project.write(
        {"yaml.py": "import json, yaml\ndef score(a, b): return yaml.safe_load(json.dumps(1))", "json.py": ""}
    )
    project.name = f"{project.folder}/yaml.py:score"
    assert project.load()() == 1


@pytest.mark.parametrize("path", ["'sv.txt'", "completion + '.txt'"])
def test_an_edit_during_a_run_is_never_used_even_if_the_code_catches_the_error(project, path):
    body = f"import utils\n    try: return utils.N * int(open({path}).read())\n    except Exception: return 0"
    project.write({"rules.py": reward(body), "utils.py": "N = 1", "sv.txt": "1"})
    score = project.load()
    project.write({"utils.py": "N = 2"})
    assert score() == 1
    project.write({"sv.txt": "2"})
    with pytest.raises(InputChanged, match=r"sv\.txt changed"):
        score()


def test_a_neighbour_that_is_not_python_is_named_before_anything_runs(project):
    project.write({"rules.py": reward("import utils"), "utils.py": "def ("})
    with pytest.raises(UsageError, match=r"utils\.py is not valid Python"):
        project.digest()


OWN_STAGE = """
from pathlib import Path
from baton import Stage
from losses import mean_loss

SUFFIX = Path("suffix" + chr(46) + "txt".lower()).read_text()

class Mine(Stage):
    def conversations(self, row):
        reply = open(row.messages[-1]["role"]).read() + SUFFIX
        return [[*row.messages[:-1], {"role": "assistant", "content": reply}]]

    def loss(self, row, logprobs, reference):
        return mean_loss(logprobs[0])
"""


def test_an_own_stage_trains_on_what_its_files_hold_in_any_store_and_is_submitted_with_them(data, store, tmp_path):
    folder, other = tmp_path / "mine", Store(shutil.copytree(store.root, tmp_path / "other"))
    write(folder, {"mine.py": OWN_STAGE, "losses.py": "mean_loss = lambda x: -x.mean()"})
    write(folder, {"assistant": "Yes", "suffix.txt": "."})

    def recipe():
        stage = {"kind": "mine.py:Mine", "from": "small/sft", "data": str(data / "sft.jsonl"), "steps": 1}
        return recipe_of(folder, mine=stage | {"batch_size": 2})

    run_here(recipe(), store)
    assert make_plan(recipe(), store).stages[0].action == "skip"
    write(folder, {"suffix.txt": "!"})
    assert make_plan(recipe(), store).stages[0].action == "run"

    write(folder, {"assistant": "No", "suffix.txt": "."})
    assert make_plan(recipe(), store).stages[0].action == "run"
    run_here(recipe(), other)
    assert checksums(other, "mine") != checksums(store, "mine")

    document = portable(make_plan(recipe(), other), other, print)
    shutil.rmtree(folder)
    assert plan_document(document, None, other).stages[0].action == "skip"


def test_a_filter_that_remembers_loses_nothing_to_the_tokenizers_sample(tmp_path):
    source = "seen = set()\ndef is_new(text, url):\n    new = url not in seen\n    seen.add(url)\n    return new"
    write(tmp_path, {"rules.py": source})
    write_rows(tmp_path / "pages.jsonl", [{"text": f"Page {n} of many.", "url": n // 2} for n in range(80)])
    store = Store(tmp_path / "store")
    run_here(recipe_of(tmp_path, tokenize={"data": "pages.jsonl", "filter": "rules.py:is_new"}), store)
    assert snapshot(store, "tokenize").manifest.metrics["documents"] == 40
