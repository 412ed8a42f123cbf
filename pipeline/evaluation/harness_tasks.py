"""Finding lm-evaluation-harness's tasks, checking that they can run, and fetching their examples."""

import ast
import inspect
import sys
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout
from importlib import import_module
from pathlib import Path
from textwrap import dedent
from types import FunctionType
from typing import Any

from lm_eval.tasks import TaskManager
from lm_eval.tasks._yaml_loader import load_yaml  # The public way to load a task also downloads its data.

from pipeline.config.evaluation import task_name
from pipeline.core.errors import UsageError, one_line, suggest


def task_index(tasks: Sequence[str]) -> TaskManager:
    """Return the harness's task index, after checking that it contains these tasks and that they can run.

    It fetches no data.
    """
    folders = [str(Path(task).parent) for task in tasks if Path(task).is_absolute()]
    # Indexing the built-in tasks takes seconds, so it is skipped if every task is a file.
    index = TaskManager(include_path=folders, include_defaults=len(folders) < len(tasks))
    for name in map(task_name, tasks):
        if name not in index.all_tasks:
            raise UsageError(f"lm-evaluation-harness has no task `{name}`. {suggest(name, index.all_tasks):.200}")
        for path in dict.fromkeys(_definitions(name, index.task_index)):
            _check_definition(name, path)
    return index


def graded_examples(tasks: Sequence[str]) -> Iterator[tuple[str, list[dict[str, Any]]]]:
    """Yield each task's name, with the examples on which a model is graded. A group has those of all its members."""
    index = task_index(tasks)
    for name in map(task_name, tasks):
        try:
            examples = [example for task in index.load(name)["tasks"].values() for example in task.eval_docs]
        except Exception as error:  # This downloads a dataset, and runs the task's own code.
            raise UsageError(
                f"Cannot read the examples of `{name}`: {type(error).__name__}: {one_line(error):.300} "
                "To decontaminate without them, name the test sets' files in `decontaminate`."
            ) from None
        yield name, examples


def _definitions(member: Any, entries: dict[str, Any]) -> Iterator[Path]:
    """Yield the YAML files of a task, or of all in a tag or a group. A group's member may be a name, list or block."""
    if isinstance(member, list):
        for inner in member:
            yield from _definitions(inner, entries)
    elif isinstance(member, dict):
        yield from _definitions([member.get("group"), member.get("task")], entries)
    elif member in entries:
        entry = entries[member]
        if not entry.yaml_path:  # A tag.
            yield from _definitions(sorted(entry.tags), entries)
            return
        yield entry.yaml_path
        if isinstance(entry.cfg.get("task"), list):
            yield from _definitions(entry.cfg["task"], entries)


def _check_definition(name: str, path: Path) -> None:
    settings = load_yaml(path, resolve_func=False)
    if settings.get("unsafe_code"):
        raise UsageError(f"`{name}` runs the code that the model writes. Baton has no sandbox for it, so remove it.")
    if settings.get("doc_to_image") or settings.get("doc_to_audio"):
        raise UsageError(f"`{name}` needs images or sound, and Baton evaluates on text. Remove it.")
    try:
        with redirect_stdout(sys.stderr):
            for function in _functions_in(load_yaml(path, resolve_func=True)):
                for module in _lazy_imports(function, set()):
                    import_module(module)
    except ImportError as error:
        # A task often raises its own error, with advice, from the one that names the module.
        missing = error.name or getattr(error.__context__, "name", None)
        needs = f"the module `{missing}`, which cannot be imported" if missing else f"a package: {one_line(error):.300}"
        raise UsageError(
            f"`{name}` needs {needs}. Install it. Many tasks have an extra, as in `pip install 'lm_eval[ifeval]'`."
        ) from None
    except Exception as error:  # This runs the task's own code.
        raise UsageError(f"Cannot load `{name}` from {path}: {type(error).__name__}: {one_line(error):.300}") from None


def _functions_in(settings: Any) -> Iterator[FunctionType]:
    if isinstance(settings, FunctionType):
        yield settings
    elif isinstance(settings, dict):
        yield from _functions_in(list(settings.values()))
    elif isinstance(settings, list):
        for value in settings:
            yield from _functions_in(value)


def _lazy_imports(function: FunctionType, seen: set[FunctionType]) -> Iterator[str]:
    """Yield the modules that a function, or one that it calls in its own file, imports whenever it is called."""
    seen.add(function)
    try:
        definition = ast.parse(dedent(inspect.getsource(function))).body[0]
    except (OSError, SyntaxError):  # It has no source that parses on its own, as with a lambda.
        return
    yield from _imports_among(getattr(definition, "body", []))
    for called in map(function.__globals__.get, function.__code__.co_names):
        if isinstance(called, FunctionType) and called.__globals__ is function.__globals__ and called not in seen:
            yield from _lazy_imports(called, seen)


def _imports_among(statements: list[ast.stmt]) -> Iterator[str]:
    """Yield the required imports. One inside a `try` is optional, unless every handler raises."""
    for statement in statements:
        if isinstance(statement, ast.Import):
            yield from (alias.name for alias in statement.names)
        elif isinstance(statement, ast.ImportFrom) and statement.module and not statement.level:
            yield statement.module
        elif isinstance(statement, ast.Try) and _always_raises(statement):
            yield from _imports_among(statement.body)


def _always_raises(statement: ast.Try) -> bool:
    return all(isinstance(handler.body[-1], ast.Raise) for handler in statement.handlers)
