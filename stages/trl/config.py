"""The recipe keys of a `trl` stage."""

from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path
from types import MappingProxyType
from typing import Annotated, Any, Self

from pydantic import Field, JsonValue, ValidationInfo, WithJsonSchema, field_validator, model_validator

from pipeline.config.inputs import InputSpec
from pipeline.config.resources import Resources
from pipeline.config.rewards import RewardsConfig
from pipeline.config.shapes import Shape
from pipeline.config.sources import Data, Layout, mixture_weights, with_stored
from pipeline.config.stage import ChatDataConfig, Lora, StageConfig
from pipeline.config.values import BatchSize, Count, Interval, ModelReference, one_or_more
from pipeline.store.folders import is_weight_file, model_files
from pipeline.store.manifest import Product
from pipeline.store.names import FUNCTION
from pipeline.store.records import digest_of_file

MICRO_BATCH = "per_device_train_batch_size"
ACCUMULATION = "gradient_accumulation_steps"
_DEFAULT_MICRO_BATCH = 8  # As in transformers.

# What a trainer learns from, if not prompts. These tables let a recipe be read without importing TRL.
_LAYOUTS: dict[str, Layout] = {
    **dict.fromkeys(("SFTTrainer", "GKDTrainer", "GOLDTrainer"), "chat"),
    **dict.fromkeys(("DPOTrainer", "KTOTrainer", "RewardTrainer", "CPOTrainer", "ORPOTrainer"), "ranked"),
}
_NEED_REWARDS = ("GRPOTrainer", "AsyncGRPOTrainer", "GMPOTrainer", "RLOOTrainer", "OnlineDPOTrainer")
_KINDS = {"SFTTrainer": "sft", "RewardTrainer": "reward"}

# The trainers' arguments that Baton sets, each with what to do instead.
_OWNED = {
    "output_dir": "The result goes to the store. Set `--store`, or use `baton export`",
    "resume_from_checkpoint": "A stage resumes by itself. To start from another model, set `from`",
    **dict.fromkeys(("save_strategy", "save_steps", "save_only_model"), "Set the stage's `checkpoint_every`"),
    **dict.fromkeys(("save_total_limit", "save_on_each_node"), "Set the stage's `keep_checkpoints`"),
    **dict.fromkeys(("deepspeed", "fsdp", "fsdp_config"), "Set `resources.zero` and `resources.deepspeed`"),
    **dict.fromkeys(("bf16", "fp16"), "Set `resources.precision`"),
    **dict.fromkeys(("use_cpu", "ddp_backend", "local_rank"), "Set `resources.device` and `resources.workers`"),
    "auto_find_batch_size": "It would change the global batch. Set `resources.micro_batch`",
    "steps_per_generation": "It counts micro-batches, which vary with the hardware. Set `args.generation_batch_size`",
    "seed": "Set the recipe's `seed`",
    "trust_remote_code": "Set the recipe's `trust_remote_code`",
    **dict.fromkeys(("report_to", "logging_dir", "run_name"), "Set the recipe's `logging`"),
    **dict.fromkeys(("eval_strategy", "eval_steps", "eval_on_start", "load_best_model_at_end"), "Set `evaluate`"),
    **dict.fromkeys(("push_to_hub", "hub_model_id", "hub_token"), "Use `baton export`"),
    "teacher_model_name_or_path": "Set the stage's `teacher`",
    "reward_weights": "Give the stage's `reward` as a mapping from reward to weight",
}
_OWNED_IN_LOADING = {"device_map", "trust_remote_code"}


class TRLConfig(ChatDataConfig, RewardsConfig):
    revision = 1
    metrics = ("loss", "grad_norm", "lr")
    placeholders = MappingProxyType({"judge": "reward", "reference": "from"})
    unfingerprinted = StageConfig.unfingerprinted | {"reward", "teacher", "tools", "batch_size"}

    trainer: Annotated[str, Field(pattern=r"^(trl(\.\w+)*[.:])?\w+$")]
    """The trainer's class, such as `KTOTrainer` or `trl.experimental.orpo.ORPOTrainer`."""
    args: Annotated[dict[str, JsonValue], WithJsonSchema({"type": "object"})] = Field({})
    """The trainer's own config, such as `{learning_rate: 1e-6, max_steps: 200}`."""
    start: ModelReference | None = Field(None, alias="from")
    """The model to start from: a stage, an artifact, a checkpoint, a folder or a Hub model."""
    batch_size: BatchSize | None = None
    """The global batch size. Defaults to what `args` and `resources.workers` make it."""
    teacher: ModelReference | None = None
    """For distillation: the teacher model."""
    tools: Annotated[list[ModelReference], one_or_more(str)] = Field([])
    """The functions that the model may call, each as `file.py:name`."""
    lora: Lora | None = None
    """Train a LoRA adapter, such as `{rank: 8}`, and keep the base weights frozen."""
    load_in_4bit: bool = False
    """With `lora`: quantize the frozen weights to NF4 while training, as in QLoRA."""
    checkpoint_every: Interval | None = None
    """The checkpoint interval, in steps or as a time. Defaults to 5min, or longer to keep the overhead within 5%."""
    keep_checkpoints: Count = 3
    """How many of the latest checkpoints to keep."""

    @field_validator("data", mode="before", json_schema_input_type=Data)
    @classmethod
    def _from_store(cls, raw: Any, info: ValidationInfo) -> Any:
        return with_stored(raw, info)

    @field_validator("args")
    @classmethod
    def _check_args(cls, args: dict[str, Any]) -> dict[str, Any]:
        owned = sorted(args.keys() & _OWNED.keys())
        if owned:
            raise ValueError(f"Baton sets `{owned[0]}` itself. {_OWNED[owned[0]]}")
        loading = args.get("model_init_kwargs")
        if isinstance(loading, dict) and _OWNED_IN_LOADING & loading.keys():
            key = min(_OWNED_IN_LOADING & loading.keys())
            raise ValueError(f"Baton sets `model_init_kwargs.{key}` itself, from the recipe and its `resources`")
        for key in args.keys() & {MICRO_BATCH, ACCUMULATION}:
            if type(args[key]) is not int or args[key] < 1:
                raise ValueError(f"expected `{key}` to be a positive integer, and found {args[key]!r:.80}")
        return args

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.load_in_4bit and not self.lora:
            raise ValueError("4-bit weights cannot be trained, so `load_in_4bit` needs `lora`")
        if self.batch_size and ACCUMULATION in self.args:
            raise ValueError(f"give only one of `batch_size` and `args.{ACCUMULATION}`")
        if mixture_weights(self.data):
            raise ValueError("TRL's trainers take one dataset, so the sources cannot have weights")
        if not all(map(FUNCTION.fullmatch, self.tools)):
            raise ValueError("name each of `tools` as `file.py:name`")
        return self

    @property
    def trainer_name(self) -> str:
        return self.trainer.replace(":", ".").rpartition(".")[2]

    @property
    def product(self) -> Product:  # type: ignore[override]
        return "reward" if self.trainer_name == "RewardTrainer" else "chat"

    @property
    def rows(self) -> Layout:
        """The layout into which data is parsed if it is not in one of TRL's forms."""
        return _LAYOUTS.get(self.trainer_name, "prompts")

    def usable_placeholders(self) -> Mapping[str, str]:
        """A function is not the default judge, since it may expect TRL's arguments."""
        return {"reference": "from"} if any(map(FUNCTION.fullmatch, self.reward or ())) else self.placeholders

    @property
    def has_rewards(self) -> bool:
        return bool(self.reward) or self.trainer_name in _NEED_REWARDS

    def counts_as(self) -> str:
        return _KINDS.get(self.trainer_name, self.kind)

    def tool_roles(self) -> list[str]:
        return [f"tools.{number}" for number in range(1, len(self.tools) + 1)]

    def needs(self) -> dict[str, InputSpec]:
        starts: tuple[Product, ...] = ("base", "chat", "reward") if self.product == "reward" else ("base", "chat")
        needs = {"from": InputSpec(self.start, starts, ("sft", "pretrain"))}
        if self.has_rewards:
            needs |= super().needs()
        if self.teacher:
            needs["teacher"] = InputSpec(self.teacher, ("base", "chat"))
        return needs | {role: InputSpec(tool, ()) for role, tool in zip(self.tool_roles(), self.tools, strict=True)}

    def global_batch(self, resources: Resources) -> int:
        """As `accelerate launch` would have it. Only workers that the recipe names count, so hardware never does."""
        workers = resources.worker_range[1] if resources.workers and resources.worker_range else 1
        args: dict[str, Any] = self.args
        return self.batch_size or args.get(MICRO_BATCH, _DEFAULT_MICRO_BATCH) * args.get(ACCUMULATION, 1) * workers

    def implied_settings(self, resources: Resources) -> dict[str, Any]:
        settings = {"trl_version": version("trl"), "global_batch": self.global_batch(resources)}
        digests = self._digests_of_named_files()
        return settings | {"args_files": digests} if digests else settings

    def _digests_of_named_files(self) -> dict[str, list[str]]:
        """The trainer opens these itself, from the working folder. A name that is no file or folder is the Hub's."""
        digests = {}
        for key, value in self.args.items():
            names_a_path = key.endswith("_path") or key == "accelerator_config"
            if not (names_a_path and value and isinstance(value, str)):
                continue
            path = Path(value)
            if path.exists():
                files = model_files(path) if path.is_dir() else [path]
                digests[key] = [digest_of_file(file) for file in files if not is_weight_file(file.name)]
        return digests

    def reports_any_metric(self) -> bool:
        return True

    def shape(self, inputs: Mapping[str, Shape]) -> Shape:
        return inputs["from"]
