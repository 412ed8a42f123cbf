import pytest

from tests.support.pausing import Pause
from tests.support.small import snapshot


@pytest.fixture
def pause(data, trained, tmp_path):
    pause = Pause(tmp_path, data, snapshot(trained, "pretrain").folder)
    pause.enable()
    yield pause
    pause.disable()
