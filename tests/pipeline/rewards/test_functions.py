import pytest

from pipeline.core.errors import UsageError
from pipeline.data.rows import Prompt
from pipeline.rewards.functions import PythonReward
from pipeline.store.inputs import find_input


@pytest.mark.parametrize("reward", ["10**400", "10**5000", "1e39", "float('nan')", "'1'"])
def test_a_reward_that_is_no_float32_is_refused(tmp_path, store, reward):
    (tmp_path / "rules.py").write_text(f"def score(prompt, completion):\n    return {reward}\n")
    function = PythonReward(find_input(f"{tmp_path}/rules.py:score", store))
    with pytest.raises(UsageError, match="must return a finite number"):
        function([(Prompt([{"role": "user", "content": "Hello"}]), "Hi")])
