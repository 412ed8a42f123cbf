"""The stages' algorithms. Each kind of stage is a folder with a config and a task, registered in `KINDS`."""

from pkgutil import resolve_name
from typing import Any

from pipeline.config.recipe import Kind, Kinds
from pipeline.config.stage import StageConfig
from stages.dpo.config import DPOConfig
from stages.grpo.config import GRPOConfig
from stages.ppo.config import PPOConfig
from stages.pretrain.config import PretrainConfig
from stages.rank.config import RankConfig
from stages.reward.config import RewardConfig
from stages.sample.config import SampleConfig
from stages.sft.config import SFTConfig
from stages.tokenize.config import TokenizeConfig
from stages.trl.config import TRLConfig

KINDS: Kinds = {
    "tokenize": Kind(TokenizeConfig, "stages.tokenize.task:tokenize"),
    "pretrain": Kind(PretrainConfig, "stages.pretrain.task:Pretraining"),
    "sft": Kind(SFTConfig, "stages.sft.task:SFT"),
    "reward": Kind(RewardConfig, "stages.reward.task:RewardModelling"),
    "ppo": Kind(PPOConfig, "stages.ppo.task:PPO"),
    "dpo": Kind(DPOConfig, "stages.dpo.task:DPO"),
    "grpo": Kind(GRPOConfig, "stages.grpo.task:GRPO"),
    "sample": Kind(SampleConfig, "stages.sample.task:Sample"),
    "rank": Kind(RankConfig, "stages.rank.task:RankCompletions"),
    "trl": Kind(TRLConfig, "stages.trl.task:train"),
}
_USER_ALGORITHM = "stages.own.task:UserTask"  # Runs every `kind: file.py:Name`.


def load_algorithm(config: StageConfig) -> Any:
    """Import a stage's task class or function. The import is lazy, so that reading a config does not load torch."""
    return resolve_name(_USER_ALGORITHM if config.code else KINDS[config.kind].algorithm)
