"""Loading a recipe, and running it."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from baton.cli.progress import following
from jobs.plan import make_plan
from jobs.recipes import find_recipe
from jobs.supervisor import run_plan
from pipeline.config.recipe import Recipe as ParsedRecipe
from pipeline.core.errors import explain_os_errors
from pipeline.store import Store
from pipeline.store.names import check_tag


@dataclass(frozen=True)
class Recipe:
    name: str
    stages: tuple[str, ...]
    _parsed: ParsedRecipe = field(repr=False)


def load_recipe(recipe: str | Path, overrides: Sequence[str] = (), *, store: str | Path | None = None) -> Recipe:
    """A file or a built-in name, with overrides such as `stages.ppo.steps=10`. The demo puts its data in the store."""
    found = find_recipe(str(recipe), [overrides] if isinstance(overrides, str) else overrides, Store.at(store), _unsaid)
    return Recipe(found.name, tuple(found.stages), found)


def run(
    recipe: Recipe | str | Path,
    *,
    store: str | Path | None = None,
    until: str | None = None,
    tag: str | None = None,
    address: str | None = None,
    progress: bool = True,
) -> dict[str, Any]:
    """Run what is missing, and return what `baton run --json` prints. A run that does not succeed raises."""
    if tag is not None:
        check_tag(tag)
    recipe, opened = recipe if isinstance(recipe, Recipe) else load_recipe(recipe, store=store), Store.at(store)
    with explain_os_errors():
        plan = make_plan(recipe._parsed.until(until), opened)
        with following() if progress else nullcontext(_unsaid) as watch:
            outcome = run_plan(plan, opened, watch, until=until, tag=tag, address=address)
    if outcome.failure:
        raise outcome.failure
    return outcome.status.model_dump(mode="json")


def _unsaid(_: object) -> None:
    pass
