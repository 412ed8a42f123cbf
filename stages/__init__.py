"""What is learned. A new kind of stage is one folder, and one line here."""

from pipeline.recipe.recipe import Kinds
from stages.ppo.settings import PPOSettings
from stages.pretrain.settings import PretrainSettings
from stages.reward.settings import RewardSettings
from stages.sft.settings import SFTSettings
from stages.tokenize.settings import TokenizeSettings

KINDS: Kinds = {
    "tokenize": TokenizeSettings,
    "pretrain": PretrainSettings,
    "sft": SFTSettings,
    "reward": RewardSettings,
    "ppo": PPOSettings,
}
