"""Commands for getting data and a recipe ready."""

import json
import re
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

from baton.cli.console import print_json, say, tell
from baton.cli.options import JsonOption, StoreOption
from pipeline.config.sources import MAX_BAD_ROWS, Source
from pipeline.config.values import Problems
from pipeline.config.yaml_loader import parse_yaml
from pipeline.core.errors import UsageError
from pipeline.data.rows import row_as_json
from pipeline.store import Store


def data(
    file: Annotated[str, Argument(help="A file, folder, glob or URL, or hf://OWNER/NAME.")],
    layout: Annotated[
        Literal["text", "chat", "ranked", "prompts"] | None, Option("--as", help="By default, the richest that fits.")
    ] = None,
    dump: Annotated[bool, Option("--dump", help="Print one JSON line for each row kept.")] = False,
    columns: Annotated[list[str] | None, Option(metavar="FIELD=COLUMN", help="As `columns:` in a recipe.")] = None,
    config: Annotated[str | None, Option(help="Of a Hub dataset.")] = None,
    split: Annotated[str | None, Option(help="Of a Hub dataset; or a sheet, or a JSON key.")] = None,
    revision: Annotated[str | None, Option(help="Of a Hub dataset.")] = None,
    container: Annotated[str | None, Option("--format", help="What the file is, if its name does not say.")] = None,
    model: Annotated[str | None, Option(help="Count its tokens, and mark those that would be trained on.")] = None,
    max_length: Annotated[int | None, Option(min=2, help="With --model. By default its context.")] = None,
    max_bad_rows: Annotated[float, Option(min=0, max=1, help="Exit 2 if a larger share is malformed.")] = MAX_BAD_ROWS,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show what Baton reads in a file, and what it drops.

    Example: baton data ratings.xlsx --as ranked --columns prompt=Question
    """
    from baton.cli.preview import Inspection, Tokenizing, guess_layout, inspection_as_json, print_inspection

    pass
    from pipeline.data.sources import list_files
    from pipeline.store.inputs import find_input

    if max_length and not model:
        raise UsageError("`--max-length` counts tokens, so it needs `--model`.")
    where = {"source": file, "config": config, "split": split, "revision": revision, "format": container}
    files = list_files(source_of(where | {"columns": columns_of(columns or [])}))
    inspection = Inspection(layout or guess_layout(files[0]))
    tokenizing = Tokenizing(find_input(model, Store.at(store)), inspection.layout, max_length) if model else None
    dumped = []
    for row in inspection.rows(files, tokenizing):
        if dump and as_json:
            dumped.append(row_as_json(row))
        elif dump:
            print(json.dumps(row_as_json(row)))
    if as_json:
        print_json(inspection_as_json(inspection) | ({"rows": dumped} if dump else {}))
    elif inspection.stats.kept:
        print_inspection(inspection, say if dump else tell)
    inspection.stats.check(max_bad_rows)


def init(
    files: Annotated[list[str], Argument(help="Text, conversations, rankings and prompts, in any order.")],
    output: Annotated[Path, Option("--output", "-o", help="The recipe to write.")] = Path("recipe.yaml"),
    name: Annotated[str | None, Option(help="By default the folder's.")] = None,
    start: Annotated[str | None, Option("--from", help="The model to start from, if there is no text.")] = None,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Write a commented recipe with the stages that some files can feed, sized for them and for this machine.

    Example: baton init books/ chats.jsonl ratings.csv
    """
    pass
    from baton.cli.starter import Machine, look_at, starting_recipe
    from pipeline.store.inputs import Folder, find_input

    if output.exists():
        raise UsageError(f"{output} already exists. Choose another name with `--output`.")
    folder = output.absolute().parent
    if start and isinstance(model := find_input(start, Store.at(store)), Folder):
        start = model.name
    found = [each for file in files for each in look_at(source_of({"source": file}))]
    for each in found:
        say(f"{each.source}: {each.layout}")
    name = re.sub(r"[^A-Za-z0-9_.-]+", "-", name or folder.name).strip(".-")[:100] or "model"
    recipe = starting_recipe(name, found, folder, Machine.here(), start)
    folder.mkdir(parents=True, exist_ok=True)
    with output.open("x", encoding="utf-8") as file:
        file.write(recipe)
    if as_json:
        print_json({"recipe": str(output.absolute()), "data": {each.source: each.layout for each in found}})
    else:
        tell(f"Wrote {output}. Next: baton plan {output}")


def schema() -> None:
    """Print a JSON Schema for recipes, for an editor to complete and check them by.

    Example: baton schema > baton.schema.json
    """
    from pipeline.config.schema import recipe_schema
    from stages import KINDS

    print_json(recipe_schema(KINDS))


def source_of(raw: dict[str, Any]) -> Source:
    problems = Problems("The data cannot be read")
    source = problems.validate(Source, raw, "data")
    problems.raise_any()
    assert source
    return source


def columns_of(options: list[str]) -> dict[str, str]:
    columns: dict[str, str] = {}
    for option in options:
        if option.lstrip().startswith("{"):
            columns |= parse_yaml(option, "--columns")
            continue
        for pair in option.split(","):
            field, equals, column = pair.partition("=")
            if not equals:
                raise UsageError(f"`--columns {pair}` should be FIELD=COLUMN, as in `--columns prompt=Frage`.")
            columns[field.strip()] = column
    return columns
