"""The Python API for loading, running and sweeping recipes."""

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from baton.cli.progress import progress_display, sweep_display
from jobs.experiments.sweep import Sweep, grid
from jobs.plan.plan import make_plan
from jobs.plan.recipes import as_plain, loader
from jobs.run.supervisor import run_plan
from pipeline.config.recipe import Recipe as ParsedRecipe
from pipeline.core.errors import explain_os_errors
from pipeline.store import Store
from pipeline.store.names import check_tag

RecipeSource = str | Path | Mapping[str, Any]
Overrides = Sequence[str] | Mapping[str, Any]


@dataclass(frozen=True)
class Recipe:
    """A validated recipe, as returned by `load_recipe`."""

    name: str
    stages: tuple[str, ...]
    _parsed: ParsedRecipe = field(repr=False)


def load_recipe(recipe: RecipeSource, overrides: Overrides = (), *, store: str | Path | None = None) -> Recipe:
    """Load a recipe from a dict, a file or a built-in name, with overrides such as `stages.ppo.steps=10`.

    Loading `demo` writes its data to the store.
    """
    parsed = _loader(recipe, overrides, Store.at(store))([])
    return Recipe(parsed.name, tuple(parsed.stages), parsed)


def run(
    recipe: Recipe | RecipeSource,
    *,
    store: str | Path | None = None,
    until: str | None = None,
    tag: str | None = None,
    address: str | None = None,
    progress: bool = True,
    upgrade: bool = False,
    profile: bool = False,
) -> dict[str, Any]:
    """Run the stages that are not cached, and return what `baton run --json` prints. Raises unless the run succeeds."""
    if tag is not None:
        check_tag(tag)
    if not isinstance(recipe, Recipe):
        recipe = load_recipe(recipe, store=store)
    opened = Store.at(store)
    with explain_os_errors():
        plan = make_plan(recipe._parsed.until(until), opened, upgrade=upgrade)
        with progress_display() if progress else nullcontext(_ignore) as watcher:
            outcome = run_plan(plan, opened, watcher, until=until, tag=tag, address=address, profile=profile)
    if outcome.failure:
        raise outcome.failure
    return outcome.status.model_dump(mode="json")


def sweep(
    recipe: Recipe | RecipeSource,
    vary: Mapping[str, Sequence[Any]],
    by: str,
    *,
    overrides: Overrides = (),
    store: str | Path | None = None,
    until: str | None = None,
    address: str | None = None,
    progress: bool = True,
) -> dict[str, Any]:
    """Run the recipe at each combination of the values in `vary`, and return what `baton sweep --json` prints."""
    plain = json.loads(json.dumps(vary, default=as_plain))
    axes = [(key, values if isinstance(values, list) else [values]) for key, values in plain.items()]
    with explain_os_errors():
        opened = Store.at(store)
        planned = Sweep.plan(_loader(recipe, overrides, opened), grid(axes), by, until, opened)
        return planned.run(opened, sweep_display() if progress else _ignore, address).as_json()


def forecast(
    recipe: Recipe | RecipeSource,
    *,
    ratio: float = 16,
    budget: float | None = None,
    overrides: Overrides = (),
    store: str | Path | None = None,
    address: str | None = None,
    progress: bool = True,
) -> dict[str, Any]:
    """Fit a scaling law to pilot runs, and return what `baton forecast --json` prints."""
    from jobs.experiments.forecast import forecast

    with explain_os_errors():
        opened = Store.at(store)
        watcher = sweep_display() if progress else _ignore
        return asdict(forecast(_loader(recipe, overrides, opened), ratio, budget, opened, watcher, address))


def _loader(recipe: Recipe | RecipeSource, overrides: Overrides, store: Store) -> Callable[[list[str]], ParsedRecipe]:
    if isinstance(overrides, Mapping):
        overrides = [f"{key}={json.dumps(value, default=as_plain)}" for key, value in overrides.items()]
    elif isinstance(overrides, str):
        overrides = [overrides]
    if isinstance(recipe, Recipe):
        recipe = recipe._parsed.document
    source = recipe if isinstance(recipe, Mapping) else str(recipe)
    return loader(source, overrides, store, _ignore)


def _ignore(*_: object) -> None:
    pass
