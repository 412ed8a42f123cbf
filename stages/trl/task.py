"""Building a TRL trainer from a stage, running it, and making an ordinary artifact of its result."""

import dataclasses
import json
import os
import socket
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate.state import AcceleratorState, GradientState
from datasets import Dataset
from peft import LoraConfig
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from pipeline.core import activity
from pipeline.core.devices import has_bf16
from pipeline.core.distributed import ProcessGroup
from pipeline.core.errors import BatonError, UsageError
from pipeline.core.secrets import redacted
from pipeline.data.default_templates import CONTINUATION_TEMPLATE, DEFAULT_CHAT_TEMPLATE, DEFAULT_RESPONSE_TEMPLATE
from pipeline.data.layouts.fields import Fields
from pipeline.data.layouts.messages import parse_template_kwargs
from pipeline.data.template_variables import default_lines, with_fixed_date
from pipeline.io.paths import remove
from pipeline.models.classes import freeze_other_modalities
from pipeline.models.loading import load_chat
from pipeline.rewards.functions import PythonReward, load_function
from pipeline.rewards.loading import RewardFunction, load_reward
from pipeline.rewards.weighted import WeightedRewards
from pipeline.store.code.loading import LoadedCode
from pipeline.store.details import Details, Environment, StoredSetup
from pipeline.store.folders import trust_remote_code
from pipeline.store.inputs import UserFunction
from pipeline.store.lineage import flatten_dict
from pipeline.store.manifest import Snapshot
from pipeline.store.work import ARTIFACT, new_prefix
from pipeline.training.checkpoint_store import latest_checkpoint
from pipeline.training.context import StageContext, StageRun
from pipeline.training.workers import Workers
from stages.trl.arguments import checked_args, deepspeed_config, find_trainer, split_batch
from stages.trl.callback import StoreCallback
from stages.trl.config import ACCUMULATION, MICRO_BATCH, TRLConfig
from stages.trl.data import is_plain_text, read_dataset
from stages.trl.lengths import count_overlong
from stages.trl.models import load_stock, master_weights, save_as_ordinary, stock_spec
from stages.trl.rewards import TRLRewards

Context = StageContext[TRLConfig]

_DEFAULT_ZERO = 2
_KWARGS = "chat_template_kwargs"


def train(run: StageRun, workers: Workers) -> Snapshot:
    """Train the stage, from its last intact checkpoint to its artifact."""
    pg = workers.pg
    context: Context = run.context(pg)
    config = context.config
    setup = _choose_setup(context)
    checkpoint = latest_checkpoint(run, pg)
    if checkpoint:
        _check_same_setup(run, checkpoint, setup)
    with activity.phase("encoding"):
        rows, stats = read_dataset(config, context.files)
    details = Details(
        setup=setup,
        settings=config.resolved_settings() | run.origin.settings,
        environment=Environment.current(torch.cuda.get_device_name() if pg.device.type == "cuda" else None),
    )
    if pg.is_main:
        if "model_init_kwargs.token" in dict(flatten_dict(config.args)):
            run.progress.notify("Baton downloads models with HF_TOKEN, and not with `args.model_init_kwargs.token`.")
        engine = f"ZeRO {setup.zero}" if setup.zero else "plain torch"
        run.progress.notify(
            f"{config.trainer_name} takes {config.global_batch(context.resources)} rows a step: {pg.size} workers x "
            f"{setup.per_device_train_batch_size} rows x {setup.gradient_accumulation_steps} micro-batches, "
            f"in {setup.precision}, on {engine}."
        )

    with run.work.staging(pg.broadcast(new_prefix)) as scratch, _under_accelerate(pg, config.trainer_name):
        if redacted(config.args) != config.args:  # The trainer pickles its config there.
            scratch.folder.chmod(0o700)
        callback = StoreCallback(run, workers, checkpoint, details)
        trainer = _build_trainer(context, setup, rows, scratch.folder, callback)
        count_overlong(trainer, rows, stats)
        if pg.is_main:
            run.progress.notify(str(stats))
        details.account = stats.stored()
        details.parameters = trainer.model.num_parameters()
        with activity.phase("training"):
            trainer.train(str(checkpoint.folder_with(lambda _: True)) if checkpoint else None)
        if not trainer.state.global_step:
            raise UsageError(
                f"{config.trainer_name} took no step, as {stats.kept:,} rows do not fill a batch. "
                "Add rows, or lower `batch_size`."
            )
        with activity.phase("saving"):
            trained = scratch.folder / "trained"
            trainer.save_model(str(trained))
            masters = master_weights(trainer.model, pg) if setup.zero and not config.lora else {}
            unset_hf_deepspeed_config()  # Or the model would be loaded sharded.
            plain_text = is_plain_text(rows[0])
            pg.broadcast(lambda: save_as_ordinary(context, trained, masters, plain_text, scratch.folder / ARTIFACT))
            artifact = callback.commit(ARTIFACT, scratch.folder / ARTIFACT, trainer.state.global_step)
    remove(scratch.folder)
    return artifact


def _choose_setup(context: Context) -> StoredSetup:
    resources = context.resources
    pg = context.pg
    precision = resources.precision or ("bf16" if has_bf16(pg.device) else "fp32")
    sharded = resources.on_deepspeed and torch.distributed.is_initialized()
    zero = (resources.zero or _DEFAULT_ZERO) if sharded else 0
    split = split_batch(context.config, resources, pg.size)
    return StoredSetup(
        engine="deepspeed" if sharded else "torch",
        workers=pg.size,
        device=pg.device.type,
        zero=zero,
        precision=precision,
        per_device_train_batch_size=split[MICRO_BATCH],
        gradient_accumulation_steps=split[ACCUMULATION],
    )


def _check_same_setup(run: StageRun, checkpoint: Snapshot, setup: StoredSetup) -> None:
    saved = checkpoint.manifest.details.setup
    assert saved
    current = setup.model_dump()
    changed = [f"{key} {value}" for key, value in saved.model_dump().items() if current.get(key) != value]
    if changed:
        raise UsageError(
            f"TRL resumes only as it began, and step {checkpoint.manifest.step} was saved with {', '.join(changed)}. "
            f"Set `resources` so, or delete {run.work.root / 'checkpoints'} to start again."
        )


@contextmanager
def _under_accelerate(pg: ProcessGroup, trainer: str) -> Iterator[None]:
    """Give accelerate the variables that its launcher sets, and clear its global state afterwards."""
    before = dict(os.environ)
    hosts = pg.all_gather(socket.gethostname())
    if torch.distributed.is_initialized():
        # It insists on an address, though the process group exists already. Without threads set, it would set its own.
        os.environ.setdefault("MASTER_ADDR", "127.0.0.1")
        os.environ["LOCAL_WORLD_SIZE"] = str(hosts.count(hosts[pg.rank]))
        os.environ["OMP_NUM_THREADS"] = str(torch.get_num_threads())
    try:
        yield
    except (ValueError, TypeError, LookupError, ImportError, NotImplementedError) as error:
        traceback.print_exc()
        raise UsageError(f"{trainer} raised {type(error).__name__}: {error!s:.1000}") from None
    finally:
        unset_hf_deepspeed_config()
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()
        os.environ.clear()
        os.environ.update(before)


def _build_trainer(
    context: Context, setup: StoredSetup, rows: list[dict[str, Any]], output: Path, callback: StoreCallback
) -> Any:
    config = context.config
    pg = context.pg
    start = context.inputs["from"].folder()
    trainer_class, config_class = find_trainer(config)
    known = {field.name for field in dataclasses.fields(config_class)}
    if_known = {
        "trust_remote_code": trust_remote_code(),
        "reward_weights": list(config.reward_weights().values()) if config.reward else None,
        "chat_template_kwargs": config.chat_template_kwargs,
    }
    defaults: dict[str, Any] = {
        "logging_steps": 1,
        "gradient_checkpointing": context.resources.activation_checkpointing,
    }
    defaults |= {key: value for key, value in if_known.items() if value and key in known}
    modules: dict[str, LoadedCode] = {}
    rewards = _load_rewards(context, modules) if config.has_rewards else None
    optional = {
        "reward_funcs": rewards.for_trainer() if rewards else None,
        "teacher_model": str(context.inputs["teacher"].folder()) if config.teacher else None,
        "tools": [_tool(context, role, modules) for role in config.tool_roles()],
        "peft_config": _peft_config(config) if config.lora else None,
    }
    if setup.zero:
        from pipeline.training.zero import init_deepspeed  # DeepSpeed is not installed everywhere.

        init_deepspeed(pg.device)
    stock_spec(config, start).weights_folder  # noqa: B018  It merges any adapter, for which the model must be whole.
    # Under ZeRO 3, transformers shards every model that it loads after this. The reward models must stay whole.
    args = config_class(
        **defaults | checked_args(config) | setup.model_dump(include={MICRO_BATCH, ACCUMULATION}),
        output_dir=str(output),
        seed=context.seed % 2**32,
        bf16=setup.precision == "bf16",
        use_cpu=setup.device == "cpu",  # Without it, each CPU worker would train a model of its own.
        deepspeed=deepspeed_config(context.resources, setup.zero) if setup.zero else None,
        save_strategy="no",  # The callback asks for checkpoints.
        report_to=[],
    )
    if rewards:
        completions_per_step = config.global_batch(context.resources)
        callback.watch(rewards, max(completions_per_step // (getattr(args, "num_generations", None) or 1), 1))
    transformers.set_seed(args.seed)
    model = load_stock(config, start, **_loading_options(context, args))
    freeze_other_modalities(model)
    model.get_input_embeddings().register_forward_pre_hook(_tick)

    trainer = trainer_class(
        model=model,
        args=args,
        train_dataset=_dataset(context, rows, output / "dataset"),
        processing_class=_tokenizer(start, config),
        callbacks=[callback],
        **{key: value for key, value in optional.items() if value},
    )
    if trainer.accelerator.num_processes != pg.size:
        raise BatonError(f"accelerate sees {trainer.accelerator.num_processes} of the {pg.size} workers.")
    return trainer


def _tokenizer(folder: Path, config: TRLConfig) -> Any:
    """TRL knows how to parse the tool calls of published chat templates, and must be told for Baton's own."""
    chat = load_chat(folder, None if config.rows == "chat" else CONTINUATION_TEMPLATE)
    tokenizer = chat.tokenizer
    # TRL applies the template itself, and recognises it by `tokenizer.chat_template`, which must stay as it is.
    tokenizer.get_chat_template = partial(_template_to_apply, tokenizer.get_chat_template, chat.template.defaults)
    if DEFAULT_CHAT_TEMPLATE in str(tokenizer.chat_template) and config.tools:
        tokenizer.response_template = DEFAULT_RESPONSE_TEMPLATE
    return tokenizer


def _template_to_apply(choose: Callable[..., str], defaults: dict[str, Any], *args: Any, **kwargs: Any) -> str:
    return with_fixed_date(default_lines(defaults) + choose(*args, **kwargs))


def _tick(*_: object) -> None:
    activity.tick()


def _dataset(context: Context, rows: Sequence[dict[str, Any]], folder: Path) -> Dataset:
    config = context.config
    if config.chat_template_kwargs or any(_KWARGS in row for row in rows):  # TRL cannot take a row's null there.
        rows = [row | {_KWARGS: config.chat_template_kwargs | parse_template_kwargs(Fields(row))} for row in rows]
    columns = {}
    for name in dict.fromkeys(name for row in rows for name in row):
        values = [row.get(name) for row in rows]
        # In a column of mixed types, `datasets` would parse a string such as "1.10" as JSON.
        is_mixed = len({isinstance(value, str) for value in values if value is not None}) > 1
        columns[name] = [json.dumps(value) if is_mixed and isinstance(value, str) else value for value in values]
    dataset = Dataset.from_dict(columns, on_mixed_types="use_json")
    if config.args.get("precompute_ref_log_probs"):  # Rank 0 hands them to the others in a file beside the dataset's.
        context.pg.broadcast(lambda: dataset.save_to_disk(folder))
        return Dataset.load_from_disk(folder)
    return dataset


def _loading_options(context: Context, args: Any) -> dict[str, Any]:
    options = {"dtype": torch.float32} | (getattr(args, "model_init_kwargs", None) or {})
    if context.config.load_in_4bit:
        compute_dtype = torch.bfloat16 if args.bf16 else torch.float32
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=compute_dtype
        )
        options["device"] = context.pg.device
    return options


def _peft_config(config: TRLConfig) -> LoraConfig:
    assert config.lora
    return LoraConfig(
        task_type="SEQ_CLS" if config.product == "reward" else "CAUSAL_LM",
        r=config.lora.rank,
        lora_alpha=config.lora.alpha or 2 * config.lora.rank,
        target_modules=config.lora.targets or "all-linear",
    )


def _tool(context: Context, role: str, modules: dict[str, LoadedCode]) -> Callable[..., Any]:
    source = context.inputs[role]
    assert isinstance(source, UserFunction)
    return load_function(source, modules)


def _load_rewards(context: Context, modules: dict[str, LoadedCode]) -> TRLRewards:
    config = context.config
    functions: list[RewardFunction] = []
    for role in config.reward_weights():
        source = context.inputs[role]
        if isinstance(source, UserFunction):
            functions.append(PythonReward(source, modules))
        else:
            functions.append(load_reward(source, context.inference_dtype, context.pg.device))
    return TRLRewards(WeightedRewards(config.reward_names(), list(config.reward_weights().values()), functions))
