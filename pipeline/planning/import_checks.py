"""Checking, without running it, that the modules which a user's function imports are installed."""

import ast
import posixpath
from collections.abc import Iterator
from importlib.util import find_spec

from pipeline.core.errors import UsageError
from pipeline.store.code.project import PACKAGE_FILE, Project
from pipeline.store.inputs import UserFunction


def check_imports(function: UserFunction) -> None:
    """Only an import that is sure to run counts, so one under `try` or `if`, or in another function, does not."""
    project = function.files.project
    if any(b"sys.path" in source for source in project.sources.values()):  # Only running it shows what it finds.
        return
    files = [project.entry]
    for file in files:
        statements = _sure_to_run(project.sources[file], function.attribute if file == project.entry else None)
        for statement in statements:
            for module in _modules(statement):
                package = module.partition(".")[0]
                if package and package not in project.neighbours and not find_spec(package):
                    raise UsageError(
                        f"{function.name} needs the module `{package}` ({file}, line {statement.lineno}), "
                        "which is not installed. Install it, or put it beside that file."
                    )
                files += [name for name in _project_files(project, file, module) if name not in files]


def is_importable(function: UserFunction) -> bool:
    try:
        check_imports(function)
    except UsageError:
        return False
    return True


def _sure_to_run(source: bytes, function: str | None) -> Iterator[ast.stmt]:
    """Yield the module's own statements, and those with which the function begins."""
    for statement in ast.parse(source).body:
        yield statement
        if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef) and statement.name == function:
            for inner in statement.body:
                if not isinstance(inner, ast.Import | ast.ImportFrom | ast.Expr | ast.Assign):  # It may return.
                    break
                yield inner


def _modules(statement: ast.stmt) -> list[str]:
    """The modules that a statement may import. A relative one begins with dots."""
    if isinstance(statement, ast.Import):
        return [alias.name for alias in statement.names]
    if isinstance(statement, ast.ImportFrom):
        prefix = "." * statement.level + (f"{statement.module}." if statement.module else "")
        return [prefix + alias.name for alias in statement.names]
    return []


def _project_files(project: Project, importer: str, module: str) -> Iterator[str]:
    """Yield the project's files that are run when `importer` imports this module."""
    parts = module.lstrip(".").split(".")
    level = len(module) - len(module.lstrip("."))
    folder = posixpath.join(importer, *[".."] * level) if level else project.neighbours.get(parts[0])
    if folder is None:
        return
    for length in range(1, len(parts) + 1):
        path = posixpath.normpath(posixpath.join(folder, *parts[:length]))
        yield from (name for name in (f"{path}.py", f"{path}/{PACKAGE_FILE}") if name in project.sources)
