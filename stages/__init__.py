"""The kinds of stage. Each is a folder, with its recipe keys in `config.py` and its algorithm in `task.py`.

A kind that has checks, estimates or a fingerprint of its own has them in `plan.py`.
"""

from typing import Any

from pipeline.config.recipe import StageSpec
from pipeline.planning.inference import InferenceKind
from pipeline.planning.kind import Kind
from pipeline.planning.training import RolloutKind, TrainingKind
from stages.dpo.config import DPOConfig
from stages.grpo.config import GRPOConfig
from stages.own.config import Stage
from stages.own.plan import UserKind
from stages.ppo.config import PPOConfig
from stages.pretrain.config import PretrainConfig
from stages.pretrain.plan import PretrainKind
from stages.rank.config import RankConfig
from stages.rank.plan import RankKind
from stages.reward.config import RewardConfig
from stages.sample.config import SampleConfig
from stages.sft.config import SFTConfig
from stages.tokenize.config import TokenizeConfig
from stages.tokenize.plan import TokenizeKind
from stages.trl.config import TRLConfig
from stages.trl.plan import TRLKind

KINDS: dict[str, Kind[Any]] = {
    "tokenize": TokenizeKind(TokenizeConfig, "stages.tokenize.task:tokenize"),
    "pretrain": PretrainKind(PretrainConfig, "stages.pretrain.task:Pretraining"),
    "sft": TrainingKind(SFTConfig, "stages.sft.task:SFT"),
    "reward": TrainingKind(RewardConfig, "stages.reward.task:RewardModelling"),
    "ppo": RolloutKind(PPOConfig, "stages.ppo.task:PPO"),
    "dpo": TrainingKind(DPOConfig, "stages.dpo.task:DPO"),
    "grpo": RolloutKind(GRPOConfig, "stages.grpo.task:GRPO"),
    "sample": InferenceKind(SampleConfig, "stages.sample.task:Sample"),
    "rank": RankKind(RankConfig, "stages.rank.task:RankCompletions"),
    "trl": TRLKind(TRLConfig, "stages.trl.task:train"),
}
_USER_KIND = UserKind(Stage, "stages.own.task:UserTask")


def kind_of(stage: StageSpec) -> Kind[Any]:
    return _USER_KIND if stage.config.code else KINDS[stage.config.kind]
