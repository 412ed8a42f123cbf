"""The Python API for loading and running recipes."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from baton.cli.progress import progress_display
from jobs.plan import make_plan
from jobs.recipes import find_recipe
from jobs.supervisor import run_plan
from pipeline.config.recipe import Recipe as ParsedRecipe
from pipeline.core.errors import explain_os_errors
from pipeline.store import Store
from pipeline.store.names import check_tag


@dataclass(frozen=True)
class Recipe:
    """A validated recipe, as returned by `load_recipe`."""

    name: str
    stages: tuple[str, ...]
    _parsed: ParsedRecipe = field(repr=False)


def load_recipe(recipe: str | Path, overrides: Sequence[str] = (), *, store: str | Path | None = None) -> Recipe:
    """Load a recipe file or a built-in recipe, with overrides such as `stages.ppo.steps=10`.

    Loading `demo` writes its data to the store.
    """
    parsed = find_recipe(
        str(recipe), [overrides] if isinstance(overrides, str) else overrides, Store.at(store), _ignore
    )
    return Recipe(parsed.name, tuple(parsed.stages), parsed)


def run(
    recipe: Recipe | str | Path,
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
    recipe, opened = recipe if isinstance(recipe, Recipe) else load_recipe(recipe, store=store), Store.at(store)
    with explain_os_errors():
        plan = make_plan(recipe._parsed.until(until), opened, upgrade=upgrade)
        with progress_display() if progress else nullcontext(_ignore) as watcher:
            outcome = run_plan(plan, opened, watcher, until=until, tag=tag, address=address, profile=profile)
    if outcome.failure:
        raise outcome.failure
    return outcome.status.model_dump(mode="json")


def _ignore(_: object) -> None:
    pass
