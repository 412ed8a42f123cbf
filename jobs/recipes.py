"""Finding a recipe: a file, or a built-in name."""

from collections.abc import Callable, Sequence
from pathlib import Path

import configs
from jobs.demo_world import write_world
from pipeline.errors import UsageError, suggest
from pipeline.recipe.recipe import Recipe, load_recipe
from pipeline.store import Store
from stages import KINDS

BUILT_IN = {path.stem: path for path in sorted(Path(configs.__file__).parent.glob("*.yaml"))}


def find_recipe(name: str, overrides: Sequence[str], store: Store, say: Callable[[str], None]) -> Recipe:
    if Path(name).is_file():
        return load_recipe(Path(name), KINDS, overrides)
    if name not in BUILT_IN:
        known = [*BUILT_IN, *(str(path) for path in Path(name).parent.glob("*.y*ml"))]
        raise UsageError(f"`{name}` is neither a recipe file nor a built-in recipe. {suggest(name, known)}")
    folder = Path()
    if name == "demo":
        write_world(folder := store.root / "data" / name)
        say(f"The demo generates its own data: made-up facts about animals, with rule-labelled rankings, in {folder}")
    return load_recipe(BUILT_IN[name], KINDS, overrides, folder)
