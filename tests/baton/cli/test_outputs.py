"""A command refuses a path that it cannot write with a message, before it does its work."""

import pytest

from pipeline.core.errors import UsageError
from pipeline.io.outputs import check_writable
from tests.support.command import here


@pytest.fixture
def unmakeable(tmp_path):
    (tmp_path / "file").touch()
    (tmp_path / "dangling").symlink_to(tmp_path / "gone")
    (tmp_path / "loop").symlink_to(tmp_path / "loop")
    return [tmp_path / name for name in ("file/new", "dangling", "loop", "x" * 300, f"new/{'x' * 300}")]


@pytest.mark.parametrize("command", ["report", "sweep", "eval", "init", "export"])
def test_an_output_in_a_folder_that_cannot_be_made_is_refused(data, store, unmakeable, command):
    arguments = {
        "report": ["--samples", 0, "-o"],
        "sweep": [data / "small.yaml", "--vary", "sft.lr=1,2", "--by", "sft.loss", "-o"],
        "eval": ["small/sft", "--prompts", data / "prompts.jsonl", "-o"],
        "init": [data / "corpus.jsonl", "-o"],
        "export": ["small/sft"],
    }[command]
    for folder in unmakeable:
        with pytest.raises(UsageError, match="Choose another path"):
            here(command, *arguments, folder / "out.html", store=store)
    assert len(store.runs()) == 2


def test_checking_a_path_leaves_nothing_behind(tmp_path):
    check_writable(tmp_path / "new/folders/out.html")
    assert list(tmp_path.iterdir()) == []
