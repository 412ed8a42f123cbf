"""Parsing a recipe: applying overrides, validating each stage, and wiring it to its inputs."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from pipeline.config.branch import BRANCH, parents_input
from pipeline.config.corpus import default_names
from pipeline.config.evaluation import (
    EVALUATIONS,
    FOR_CHAT_MODELS,
    MAX_WINDOW,
    NAMED_ROLES,
    ROLES,
    Evaluate,
    Evaluation,
    check_harness,
    evaluations_for,
    resolve_stride,
)
from pipeline.config.gates import START, parse_criterion, parse_gate
from pipeline.config.inputs import PRODUCTS, InputSpec
from pipeline.config.metric_names import aliases_of, check_unambiguous, gate_aliases
from pipeline.config.recipe import Kinds, Recipe, RecipeConfig, StageSpec
from pipeline.config.resources import Resources
from pipeline.config.shapes import Shape
from pipeline.config.sources import Source
from pipeline.config.stage import ChatDataConfig, StageConfig, TrainingConfig
from pipeline.config.tools import ToolsConfig
from pipeline.config.user_code import UserCode
from pipeline.config.values import BaseConfig, Problems, check_name
from pipeline.config.yaml_loader import parse_yaml
from pipeline.core.errors import UsageError, suggest
from pipeline.core.secrets import remember, remember_assignment
from pipeline.io.text import read_text
from pipeline.io.urls import is_remote
from pipeline.store.manifest import Product
from pipeline.store.names import FUNCTION

_WITHOUT_BASELINE = (".kl", ".win_rate", ".low", ".high")


def load_recipe(path: Path, kinds: Kinds, overrides: Sequence[str] = (), folder: Path | None = None) -> Recipe:
    """Read a recipe file. Relative paths are resolved against `folder`, which defaults to the file's folder."""
    document = parse_yaml(read_text(path), str(path))
    if not isinstance(document, dict):
        raise UsageError(f"{path} is not a recipe: it should be a mapping with `name` and `stages`.")
    document = {"name": path.stem} | document
    return parse_recipe(document, kinds, overrides, folder=folder or path.parent, where=str(path))


def parse_recipe(
    document: dict[str, Any], kinds: Kinds, overrides: Sequence[str] = (), folder: Path = Path(), where: str = "recipe"
) -> Recipe:
    """Validate a recipe, and report all its problems in one error."""
    remember(document)
    for override in overrides:
        remember_assignment(override)
        document = _apply_override(document, override)
        remember(document)
    blocks = {}
    if isinstance(document.get("stages"), dict):
        blocks = _expand_shorthands(document["stages"], kinds)
        document = document | {"stages": blocks}
    products = {name: _product(name, block, kinds) for name, block in blocks.items()}
    problems = Problems(f"{where} cannot run", {"folder": folder, "stages": list(blocks), "products": products})
    top_level = problems.validate(RecipeConfig, document, "")
    configs = {name: _parse_stage(name, block, kinds, folder, problems) for name, block in blocks.items()}
    problems.raise_any()
    assert top_level

    stages: dict[str, StageSpec] = {}
    for name, config in configs.items():
        assert config
        if top_level.chat_template_kwargs and isinstance(config, ChatDataConfig):
            kwargs = top_level.chat_template_kwargs | config.chat_template_kwargs
            config = config.model_copy(update={"chat_template_kwargs": kwargs})
        stages[name] = _wire_stage(name, config, top_level, stages, problems)
    stages = _with_rollout_workers(stages, top_level, kinds, problems)
    evaluate_blocks = [top_level.evaluate, *(stage.config.evaluate for stage in stages.values())]
    for name, stage in stages.items():
        if stage.config.product == "tokens":
            with problems.at(f"stages.{name}.decontaminate"):
                stages[name] = _with_test_sets(stage, evaluate_blocks)
    problems.raise_any()
    portable = _dump(top_level) | {"stages": {name: _dump(stage.config) for name, stage in stages.items()}}
    return Recipe(top_level.name, top_level.seed, stages, portable)


def _with_rollout_workers(
    stages: dict[str, StageSpec], top_level: RecipeConfig, kinds: Kinds, problems: Problems
) -> dict[str, StageSpec]:
    """Leave the recipe's `rollout_workers` only to the stages that can use them."""
    able = [name for name, kind in kinds.items() if kind.takes_rollout_workers]
    rule = f"rollout workers sample only for these kinds of stage: {', '.join(able)}"
    unable = {name: stage for name, stage in stages.items() if stage.config.kind not in able}
    if top_level.resources.rollout_workers and len(unable) == len(stages):
        problems.add("resources.rollout_workers", f"{rule}. The recipe has none, so remove the key")
    for name, stage in unable.items():
        if stage.config.resources.rollout_workers:
            problems.add(f"stages.{name}.resources.rollout_workers", f"{rule}. Remove the key")
        if stage.resources.rollout_workers:
            unable[name] = replace(stage, resources=stage.resources.overlaid(Resources(rollout_workers=0)))
    return stages | unable


def _with_test_sets(stage: StageSpec, blocks: Sequence[Evaluate]) -> StageSpec:
    """Give a tokenize stage what its `decontaminate` names: its own files, or the data of every `evaluate` block."""
    config: Any = stage.config
    if config.decontaminate is not True:
        sources = config.decontaminate or []
        named = zip(default_names(sources), sources, strict=True)
        return replace(stage, test_sets={name: [source] for name, source in named})
    tasks: dict[str, list[Source]] = {}
    for block in blocks:
        for task in EVALUATIONS:
            data = getattr(block, task)
            if not isinstance(data, list):
                continue
            for source in data:
                if not isinstance(source, Source):
                    continue
                unnamed = source.model_copy(update={"name": None})  # Two blocks may name one file differently.
                if unnamed not in tasks.get(task, ()):
                    tasks.setdefault(task, []).append(unnamed)
    benchmarks = sorted({task for block in blocks for task in block.benchmarks or ()})
    if not tasks and not benchmarks:
        raise UsageError("the recipe has no evaluation data. Add some to `evaluate`, or name the files here")
    return replace(stage, test_sets=tasks, test_benchmarks=benchmarks)


def _dump(config: BaseConfig) -> dict[str, Any]:
    return config.model_dump(mode="json", by_alias=True, exclude_unset=True)


def _apply_override(document: dict[str, Any], override: str) -> dict[str, Any]:
    """Return a copy of the document with a `dotted.key=value` override applied."""
    key, equals, text = override.partition("=")
    if not equals or not all(key.split(".")):
        raise UsageError(f"`{override}` is not an override. Write KEY=VALUE, as in `stages.pretrain.steps=100`.")

    def put(block: Any, path: list[str]) -> Any:
        # Copy each level, since YAML anchors let two stages share one block.
        if not path:
            return parse_yaml(text, f"The override `{override}`")
        if not isinstance(block, dict | None):
            raise UsageError(f"`{override}` cannot set `{path[0]}` inside {block!r}. Override that whole value.")
        block = block or {}
        return block | {path[0]: put(block.get(path[0]), path[1:])}

    return put(document, key.split("."))


def _expand_shorthands(blocks: dict[str, Any], kinds: Kinds) -> dict[str, Any]:
    expanded: dict[str, Any] = {}
    for name, block in blocks.items():
        config_class = _config_class(name, block, kinds)
        expanded |= config_class.expand_shorthands(name, block) if config_class else {name: block}
    return expanded


def _config_class(name: str, block: Any, kinds: Kinds) -> type[StageConfig] | None:
    kind = kinds.get(str(block.get("kind") or name)) if isinstance(block, dict) else None
    return kind.config if kind else None


def _product(name: str, block: Any, kinds: Kinds) -> Product | None:
    config_class = _config_class(name, block, kinds)
    return config_class.product if config_class else None


def _parse_stage(name: str, block: Any, kinds: Kinds, folder: Path, problems: Problems) -> StageConfig | None:
    where = f"stages.{name}"
    try:
        check_name(name)
    except ValueError as error:
        problems.add(where, str(error))
        return None
    if not isinstance(block, dict | None):
        problems.add(where, f"expected a mapping of settings, and found {block!r}")
        return None
    block = block or {}
    kind = str(block.get("kind") or name)
    custom = FUNCTION.fullmatch(kind)
    if custom:
        file, class_name = custom.groups()
        if not is_remote(file):
            file = str((folder / Path(file).expanduser()).resolve())
        with problems.at(f"{where}.kind"):
            config_class = UserCode.read(file, class_name).kind()
            return problems.validate(config_class, block | {"kind": f"{file}:{class_name}"}, where)
        return None
    if kind not in kinds:
        problems.add(where, f"`{kind}` is not a kind of stage. Set one with `kind:`. {suggest(kind, kinds)}")
        return None
    return problems.validate(kinds[kind].config, block | {"kind": kind}, where)


def _wire_stage(
    name: str, config: StageConfig, top_level: RecipeConfig, earlier: dict[str, StageSpec], problems: Problems
) -> StageSpec:
    """Resolve a stage's inputs, shape, resources and evaluations, given the stages before it."""
    where = f"stages.{name}"
    later = top_level.stages.keys() - earlier.keys()
    inputs = {}
    for role, spec in _with_parents_inputs(config.all_needs(), earlier).items():
        with problems.at(f"{where}.{role}"):
            source = _resolve_input(spec, earlier, later)
            if source:
                inputs[role] = source
    shape = Shape()
    with problems.at(where):
        input_shapes = {role: earlier[source].shape for role, source in inputs.items() if source in earlier}
        shape = config.shape(dict.fromkeys(config.needs(), Shape()) | input_shapes)

    resources = top_level.resources.overlaid(config.resources)
    if resources.offload_optimizer and not resources.on_deepspeed:
        problems.add("resources", "`offload_optimizer` needs the DeepSpeed engine")
    if resources.engine == "deepspeed" and not find_spec("deepspeed"):
        problems.add("resources", "DeepSpeed is not installed. Install it, or set `engine: torch`")

    corpus = inputs.get("corpus")
    if not corpus and inputs.get("from") in earlier:
        corpus = earlier[inputs["from"]].corpus
    elif not corpus and BRANCH in inputs:
        corpus = next((stage.corpus for stage in reversed(earlier.values()) if stage.corpus), None)
    defaults = {role: inputs[source] for role, source in config.usable_placeholders().items() if source in inputs}
    if corpus:
        defaults["corpus"] = corpus
    products = {other.name: other.config.product for other in earlier.values()}
    evaluations = []
    with problems.at(f"{where}.evaluate"):
        evaluations = _stage_evaluations(config, top_level, defaults, products, later)
        for evaluation in evaluations:
            resolve_stride(evaluation.options.get("stride"), shape.context or MAX_WINDOW)
    every = config.evaluate.every or top_level.evaluate.every
    stage = StageSpec(name, config, inputs, shape, resources, top_level.logging, corpus, evaluations, every, [])
    if inputs.get("corpus") in earlier:
        stage = replace(stage, corpus_sources=earlier[inputs["corpus"]].config.corpus_sources())
    return _with_gates(stage, earlier, problems)


def _with_gates(stage: StageSpec, earlier: dict[str, StageSpec], problems: Problems) -> StageSpec:
    where = f"stages.{stage.name}"
    config = stage.config
    if isinstance(config, TrainingConfig) and config.best:
        with problems.at(f"{where}.best"):
            per_step = [name for name in config.reported() if name not in config.final_metrics]
            for evaluation in stage.evaluations:
                if evaluation.task.periodic:
                    per_step += evaluation.metrics
            stage = replace(stage, best=parse_criterion(config.best, per_step, aliases=aliases_of(stage)))
    metrics = stage.metrics() + [f"{other.name}.{metric}" for other in earlier.values() for metric in other.metrics()]
    if "from" in stage.inputs:
        metrics += _baseline_metrics(stage, earlier.get(stage.inputs["from"]))
    for text in config.require:
        with problems.at(f"{where}.require"):
            gate = parse_gate(text, metrics, config.reports_any_metric(), gate_aliases(stage, earlier.values()))
            check_unambiguous(gate, stage, earlier.values())
            stage.gates.append(gate)
    return stage


def _baseline_metrics(stage: StageSpec, start: StageSpec | None) -> list[str]:
    """The metrics that are also measured on the starting model. `start` is None for one from outside the recipe."""
    metrics = []
    for evaluation in stage.evaluations:
        has_baseline = evaluation.has_baseline_on(start.config.product) if start else evaluation.task.has_baseline
        if has_baseline:
            metrics += [START + name for name in evaluation.metrics if not name.endswith(_WITHOUT_BASELINE)]
    return metrics


def _with_parents_inputs(needs: dict[str, InputSpec], earlier: dict[str, StageSpec]) -> dict[str, InputSpec]:
    """A branch's `from` defaults to its parent's, and so does any other input that no earlier stage makes."""
    branch = needs[BRANCH].named if BRANCH in needs else None
    if not branch:
        return needs
    products = {stage.config.product for stage in earlier.values()}
    completed = dict(needs)
    for role, spec in needs.items():
        if spec.named is None and (role == "from" or products.isdisjoint(spec.accepts)):
            completed[role] = replace(spec, named=parents_input(branch, role))
    return completed


def _resolve_input(spec: InputSpec, earlier: dict[str, StageSpec], later: set[str]) -> str | None:
    if spec.named is None:
        return _nearest_stage(spec, list(reversed(earlier.values())))
    if spec.named in later:
        raise UsageError(f"`{spec.named}` does not come before this stage")
    if spec.named in earlier:
        spec.check(spec.named, earlier[spec.named].config.product)
    return spec.named


def _nearest_stage(spec: InputSpec, stages: list[StageSpec]) -> str | None:
    """Return the name of the default input. `stages` lists the earlier stages, nearest first."""
    if spec.default_kinds:
        wanted = f"{' or '.join(spec.default_kinds)} stage"
        candidates = [stage for kind in spec.default_kinds for stage in stages if stage.config.counts_as() == kind]
    else:
        wanted = f"stage that makes {PRODUCTS[spec.accepts[0]]}"
        candidates = [stage for stage in stages if stage.config.product in spec.accepts]
    if candidates:
        return candidates[0].name
    if spec.optional:
        return None
    raise UsageError(f"no {wanted} comes before this one. Add one, or set this key")


def _stage_evaluations(
    config: StageConfig,
    top_level: RecipeConfig,
    defaults: Mapping[str, str],
    earlier: Mapping[str, Product],
    later: Collection[str],
) -> list[Evaluation]:
    """Merge the recipe's `evaluate` block with the stage's, and return the evaluations to run.

    An evaluation that does not apply to the stage is skipped if the recipe requested it, and an error if the stage did.
    """
    stage_keys = config.evaluate.model_fields_set
    merged = top_level.evaluate.overlaid(config.evaluate)
    inherited = (config if isinstance(config, ChatDataConfig) else top_level).chat_template_kwargs
    merged = merged.model_copy(update={"chat_template_kwargs": inherited | merged.chat_template_kwargs})
    if isinstance(config, ToolsConfig):
        merged = merged.with_tools_of(config)
    check_harness(merged)
    for key in stage_keys & EVALUATIONS.keys():
        if getattr(merged, key) and config.product not in EVALUATIONS[key].fits:
            raise UsageError(f"`{key}` does not fit what a {config.kind} stage makes")
    if config.product != "chat":
        merged = merged.model_copy(update={key: None for key in FOR_CHAT_MODELS if key not in stage_keys})

    inputs = dict(defaults)
    for role in NAMED_ROLES:
        named = getattr(merged, role)
        if named in later and role in stage_keys:
            raise UsageError(f"`{role}` names `{named}`, which does not come before this stage")
        if named in earlier:
            ROLES[role].check(named, earlier[named])
        if named and named not in later:
            inputs[role] = named
    return evaluations_for(config.product, merged, inputs)
