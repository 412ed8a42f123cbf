"""From a recipe's text to its stages, each wired to its inputs."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from pipeline.config.evaluation import (
    EVALUATIONS,
    GENERATIVE,
    MAX_WINDOW,
    NAMED_ROLES,
    ROLES,
    Evaluate,
    Evaluation,
    check_harness,
    evaluations_for,
    stride_within,
)
from pipeline.config.gates import parse_criterion, parse_gate
from pipeline.config.inputs import PRODUCTS, InputSpec
from pipeline.config.recipe import Kinds, Recipe, RecipeConfig, StageSpec
from pipeline.config.shapes import Shape
from pipeline.config.stage import StageConfig, TrainingConfig
from pipeline.config.user_code import UserCode
from pipeline.config.values import BaseConfig, Problems, check_name
from pipeline.config.yaml_loader import parse_yaml
from pipeline.core.errors import UsageError, suggest
from pipeline.core.text import read_text
from pipeline.core.urls import is_remote
from pipeline.store.manifest import Product
from pipeline.store.names import FUNCTION

_RANKABLE = ("samples", "rankings")


def load_recipe(path: Path, kinds: Kinds, overrides: Sequence[str] = (), folder: Path | None = None) -> Recipe:
    """Read a recipe file. Relative paths start from `folder`, which is the file's unless given."""
    document = parse_yaml(read_text(path), str(path))
    if not isinstance(document, dict):
        raise UsageError(f"{path} is not a recipe: it should be a mapping with `name` and `stages`.")
    document = {"name": path.stem} | document
    return parse_recipe(document, kinds, overrides, folder=folder or path.parent, where=str(path))


def parse_recipe(
    document: dict[str, Any], kinds: Kinds, overrides: Sequence[str] = (), folder: Path = Path(), where: str = "recipe"
) -> Recipe:
    """Check every stage, and report all that is wrong in one error."""
    for override in overrides:
        document = _overridden(document, override)
    blocks = _spelt_out(document["stages"], kinds) if isinstance(document.get("stages"), dict) else {}
    document = document | ({"stages": blocks} if blocks else {})
    rankable = [
        name for name, block in blocks.items() if (kind := _kind_of(name, block, kinds)) and kind.product in _RANKABLE
    ]
    problems = Problems(f"{where} cannot run", {"folder": folder, "stages": list(blocks), "rankable": rankable})
    top_level = problems.validate(RecipeConfig, document, "")
    config = {name: _parse_stage(name, block, kinds, folder, problems) for name, block in blocks.items()}
    problems.raise_any()
    assert top_level

    stages: dict[str, StageSpec] = {}
    for name, each in config.items():
        assert each
        stages[name] = _wire(name, each, top_level, stages, problems)
    problems.raise_any()
    portable = _dump(top_level) | {"stages": {name: _dump(stage.config) for name, stage in stages.items()}}
    return Recipe(top_level.name, top_level.seed, stages, portable)


def _dump(config: BaseConfig) -> dict[str, Any]:
    return config.model_dump(mode="json", by_alias=True, exclude_unset=True)


def _overridden(document: dict[str, Any], override: str) -> dict[str, Any]:
    key, equals, text = override.partition("=")
    if not equals or not all(key.split(".")):
        raise UsageError(f"`{override}` is not an override. Write KEY=VALUE, as in `stages.pretrain.steps=100`.")

    def put(block: Any, path: list[str]) -> Any:
        # Copies on the way down, since YAML anchors let two stages share one block.
        if not path:
            return parse_yaml(text, f"The override `{override}`")
        if not isinstance(block, dict | None):
            raise UsageError(f"`{override}` cannot set `{path[0]}` inside {block!r}. Override that whole value.")
        return {**(block or {}), path[0]: put((block or {}).get(path[0]), path[1:])}

    return put(document, key.split("."))


def _spelt_out(blocks: dict[str, Any], kinds: Kinds) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, block in blocks.items():
        kind = _kind_of(name, block, kinds)
        found |= kind.spelt_out(name, block) if kind else {name: block}
    return found


def _kind_of(name: str, block: Any, kinds: Kinds) -> type[StageConfig] | None:
    kind = kinds.get(str(block.get("kind") or name)) if isinstance(block, dict) else None
    return kind.config if kind else None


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
    kind = str((block or {}).get("kind") or name)
    if own := FUNCTION.fullmatch(kind):
        file = own[1] if is_remote(own[1]) else str((folder / Path(own[1]).expanduser()).resolve())
        with problems.at(f"{where}.kind"):
            own_kind = UserCode.read(file, own[2]).kind()
            return problems.validate(own_kind, {**(block or {}), "kind": f"{file}:{own[2]}"}, where)
        return None
    if kind not in kinds:
        problems.add(where, f"`{kind}` is no kind of stage; name one with `kind:`. {suggest(kind, kinds)}")
        return None
    return problems.validate(kinds[kind].config, {**(block or {}), "kind": kind}, where)


def _wire(
    name: str, config: StageConfig, top_level: RecipeConfig, earlier: dict[str, StageSpec], problems: Problems
) -> StageSpec:
    where, later = f"stages.{name}", top_level.stages.keys() - earlier.keys()
    inputs = {}
    for role, need in config.all_needs().items():
        with problems.at(f"{where}.{role}"):
            inputs[role] = _input(need, earlier, later)
    shape = Shape()
    with problems.at(where):
        known = {role: earlier[source].shape for role, source in inputs.items() if source in earlier}
        shape = config.shape(dict.fromkeys(config.needs(), Shape()) | known)

    resources = top_level.resources.overlaid(config.resources)
    if resources.offload_optimizer and not resources.on_deepspeed:
        problems.add("resources", "`offload_optimizer` needs the DeepSpeed engine")
    if resources.engine == "deepspeed" and not find_spec("deepspeed"):
        problems.add("resources", "DeepSpeed is not installed. Install it, or set `engine: torch`")

    corpus = inputs.get("corpus") or (earlier[start].corpus if (start := inputs.get("from", "")) in earlier else None)
    defaults = {role: inputs.get(own) for role, own in config.stand_ins.items()} | {"corpus": corpus}
    evaluations, products = [], {other.name: other.config.product for other in earlier.values()}
    with problems.at(f"{where}.evaluate"):
        given = {role: source for role, source in defaults.items() if source}
        evaluations = _stage_evaluations(config, top_level.evaluate, given, products, later)
        for each in evaluations:
            stride_within(each.options.get("stride"), shape.context or MAX_WINDOW)
    every = config.evaluate.every or top_level.evaluate.every
    stage = StageSpec(name, config, inputs, shape, resources, top_level.logging, corpus, evaluations, every, [])
    return _with_gates(stage, earlier, problems)


def _with_gates(stage: StageSpec, earlier: dict[str, StageSpec], problems: Problems) -> StageSpec:
    where, config = f"stages.{stage.name}", stage.config
    if isinstance(config, TrainingConfig) and config.best:
        with problems.at(f"{where}.best"):
            stepwise = [name for name in config.reported() if name not in config.final_metrics]
            periodic = [name for each in stage.evaluations if each.task.periodic for name in each.metrics]
            stage = replace(stage, best=parse_criterion(config.best, stepwise + periodic))
    metrics = stage.metrics() + [f"{other.name}.{metric}" for other in earlier.values() for metric in other.metrics()]
    for text in config.require:
        with problems.at(f"{where}.require"):
            stage.gates.append(parse_gate(text, metrics))
    return stage


def _input(need: InputSpec, earlier: dict[str, StageSpec], later: set[str]) -> str:
    if need.named is None:
        return _nearest(need, list(reversed(earlier.values())))
    if need.named in later:
        raise UsageError(f"`{need.named}` does not come before this stage")
    if need.named in earlier:
        need.check(need.named, earlier[need.named].config.product)
    return need.named


def _nearest(need: InputSpec, stages: list[StageSpec]) -> str:
    if need.default_kinds:
        wanted = f"{' or '.join(need.default_kinds)} stage"
        fitting = [stage for kind in need.default_kinds for stage in stages if stage.config.kind == kind]
    else:
        wanted = f"stage that makes {PRODUCTS[need.accepts[0]]}"
        fitting = [stage for stage in stages if stage.config.product in need.accepts]
    if not fitting:
        raise UsageError(f"no {wanted} comes before this one. Add one, or set this key")
    return fitting[0].name


def _stage_evaluations(
    config: StageConfig,
    common: Evaluate,
    defaults: Mapping[str, str],
    earlier: Mapping[str, Product],
    later: Collection[str],
) -> list[Evaluation]:
    """What the recipe's own block asks is left out where it does not fit. What the stage's asks must fit."""
    own, wanted = config.evaluate.model_fields_set, common.overlaid(config.evaluate)
    check_harness(wanted)
    for key in own & EVALUATIONS.keys():
        if getattr(wanted, key) and config.product not in EVALUATIONS[key].fits:
            raise UsageError(f"`{key}` does not fit what a {config.kind} stage makes")
    if config.product != "chat":
        wanted = wanted.model_copy(update={key: None for key in GENERATIVE if key not in own})

    inputs = dict(defaults)
    for role in NAMED_ROLES:
        if (named := getattr(wanted, role)) in later and role in own:
            raise UsageError(f"`{role}` names `{named}`, which does not come before this stage")
        if named in earlier:
            ROLES[role].check(named, earlier[named])
        if named and named not in later:
            inputs[role] = named
    return evaluations_for(config.product, wanted, inputs)
