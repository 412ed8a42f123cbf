import pytest

from pipeline.rl.task import RLTask
from tests.support.small import copy_of
from tests.support.spying import record_results


@pytest.fixture
def new_store(trained, tmp_path_factory):
    return lambda: copy_of(trained, tmp_path_factory.mktemp("store"))


@pytest.fixture
def rollouts(monkeypatch):
    """Each step's `Rollout`."""
    return record_results(monkeypatch, RLTask, "rollout")
