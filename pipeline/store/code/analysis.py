"""What a module's source shows of its imports and of the files that it uses, without running it.

Each expression that may be a path is evaluated to a glob pattern, with `*` for what only the running code knows. So
`Path(__file__).parent / "lists" / f"{language}.txt"` becomes `lists/*.txt`.
"""

import ast
import glob
import posixpath
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

_FOLDER = "\0"  # Stands for the project's folder. No path has this character.
_MAX_PATH_LENGTH = 1024
_PLACEHOLDER = re.compile(r"\{[^{}]*\}|%(\(\w+\))?[sd]")
_SAME_PATH = {"resolve", "absolute", "as_posix", "abspath", "realpath", "normpath", "fspath", "str"}
_JOINS = {"os.path.join", "path.join", "osp.join", "join"}
_LISTS = {"iterdir", "listdir", "scandir", "walk"}
_PROBES = {"exists", "is_file", "isfile", "glob", "rglob", *_LISTS}
_READS = re.compile("open|load|read|pretrained")
_RUNS = re.compile("^([Pp]open|system|run|check_call|check_output|getoutput)$")
_REDIRECTION = re.compile(r">+\s*\S+")
_WRITES = {"write_text", "write_bytes", "touch", "mkdir", "makedirs", "FileHandler", "RotatingFileHandler"}


@dataclass(frozen=True)
class Import:
    module: str  # Empty in `from . import x`. It may have a `*`, if it is computed.
    level: int = 0
    names: tuple[str, ...] = ()  # What `from` takes from it, which may be submodules.


@dataclass(frozen=True)
class PathPattern:
    glob: str  # Relative to the project's folder, or absolute.
    is_guess: bool  # Its first component is computed, so most of what it matches may be unrelated.
    is_anchored: bool  # It is derived from `__file__`.


class ModuleAnalysis:
    """`name` is the module's path, relative to the project's folder."""

    def __init__(self, name: str, tree: ast.Module) -> None:
        self._name = name
        tree.body = [node for node in tree.body if not _is_main_guard(node)]
        self._nodes = list(ast.walk(tree))
        self._calls = [node for node in self._nodes if isinstance(node, ast.Call)]
        self._variables = _assigned_once(self._nodes)
        self._values: dict[ast.AST, str] = {}
        self._operands: set[ast.AST] = set()  # These are only parts of a longer path, or are written to.
        for node in reversed(self._nodes):
            self._value(node)
        for call in filter(_is_write, self._calls):
            self._operand(_subject(call))
        extensions = [self._operand(call.args[-1]) for call in self._calls if _extends_import_path(call)]
        folders = [pattern.glob for value in extensions for pattern in self._patterns(value, is_glob=False)]
        self.import_folders = [folder for folder in folders if not posixpath.isabs(folder)]

    @property
    def tests_existence(self) -> bool:
        return any(_callee(call) in _PROBES for call in self._calls)

    def imports(self) -> Iterator[Import]:
        for node in self._nodes:
            if isinstance(node, ast.Import):
                yield from (Import(alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield Import(node.module or "", node.level, tuple(alias.name for alias in node.names))
            elif isinstance(node, ast.Call) and _callee(node) in ("import_module", "__import__") and node.args:
                name = self._value(node.args[0])
                yield Import(name.lstrip("."), len(name) - len(name.lstrip(".")))

    def paths(self) -> Iterator[PathPattern]:
        opened = self._first_arguments(_READS)
        commands = self._first_arguments(_RUNS)
        for node, value in self._values.items():
            if node in commands and not isinstance(node, ast.List | ast.Tuple):
                for word in self._words(node):
                    yield from self._patterns(word, is_glob=False)
            # A bare word, such as the key in `row["data"]`, is a path only where it is opened.
            elif node not in self._operands and (node in opened or "/" in value or "." in value):
                yield from self._patterns(value, isinstance(node, ast.Call) and _callee(node).endswith("glob"))

    def scripts(self) -> Iterator[str]:
        """Yield the Python files that the module may run in a subprocess, relative to the project's folder."""
        for command in self._first_arguments(_RUNS):
            for before, word in pairwise(["", *self._words(command)]):
                path = word.replace(".", "/") + ".py" if before == "-m" else word.removeprefix(_FOLDER + "/")
                if path.endswith(".py") and "*" not in path and not posixpath.isabs(path):
                    yield posixpath.normpath(path)

    def _words(self, command: ast.AST) -> list[str]:
        """The words of a command, but for the files that its output is redirected to."""
        if isinstance(command, ast.List | ast.Tuple):
            return [self._value(word) for word in command.elts]
        text = _REDIRECTION.sub("", _unescape(self._value(command)))
        return [word.strip("'\"") for word in text.split()]

    def _first_arguments(self, callee: re.Pattern[str]) -> set[ast.AST]:
        return {call.args[0] for call in self._calls if call.args and callee.search(_callee(call))}

    def _patterns(self, value: str, is_glob: bool) -> Iterator[PathPattern]:
        if len(value) > _MAX_PATH_LENGTH:
            return
        _, anchor, path = value.rpartition(_FOLDER + "/")
        folders = {""}
        if path.startswith("*/") and not anchor:  # An unknown folder may be the project's, or the module's.
            folders.add(posixpath.dirname(self._name))
            path = re.sub(r"^(\*/)+", "", path)
            is_glob = False
        for folder in folders:
            pattern = posixpath.normpath(posixpath.join(folder, path))
            first = next((part for part in pattern.split("/") if part != ".."), "")
            is_guess = "*" in first.replace("[*]", "") and not is_glob
            if anchor or not is_guess or re.search(r"\.\w+$", pattern):
                yield PathPattern(pattern, is_guess, bool(anchor))

    def _operand(self, node: ast.AST) -> str:
        self._operands.add(node)
        return self._value(node)

    def _value(self, node: ast.AST) -> str:
        if node not in self._values:
            self._values[node] = "*"  # In case a variable is defined by itself.
            self._values[node] = re.sub(r"\*{3,}", "*", self._evaluate(node))[: _MAX_PATH_LENGTH + 1]
        return self._values[node]

    def _evaluate(self, node: ast.AST) -> str:
        match node:
            case ast.Constant(str(text)) if _FOLDER not in text:
                return glob.escape(text)
            case ast.Name("__file__"):
                return f"{_FOLDER}/{glob.escape(self._name)}"
            case ast.Name(name, ast.Load()) if name in self._variables:
                return self._operand(self._variables[name])
            case ast.FormattedValue(value):
                return self._operand(value)
            case ast.JoinedStr(parts):
                return "".join(map(self._operand, parts))
            case ast.BinOp(left, ast.Add(), right):
                return self._operand(left) + self._operand(right)
            case ast.BinOp(left, ast.Div(), right):
                return posixpath.join(self._operand(left), self._operand(right))
            case ast.BinOp(ast.Constant(str()) as text, ast.Mod()) | ast.Call(ast.Attribute(text, "format")):
                return _PLACEHOLDER.sub("*", self._operand(text))
            case ast.Attribute(_, "sep"):
                return "/"
            case ast.Attribute(path, "parent"):
                return _parent(self._operand(path))
            case ast.Subscript(ast.Attribute(path, "parents"), ast.Constant(int(index))):
                return _parent(self._operand(path), index + 1)
            case ast.Call():
                return self._evaluate_call(node)
        return "*"

    def _evaluate_call(self, call: ast.Call) -> str:
        callee = _callee(call)
        match call:
            case ast.Call(ast.Attribute(path, "joinpath"), parts):
                return posixpath.join(*map(self._operand, [path, *parts]))
            case ast.Call(ast.Attribute(path, "with_name"), [name]):
                return posixpath.join(_parent(self._operand(path)), self._operand(name))
            case ast.Call(ast.Attribute(path, "with_suffix"), [suffix]):
                return posixpath.splitext(self._operand(path))[0] + self._operand(suffix)
            case ast.Call(ast.Name("glob" | "iglob") | ast.Attribute(ast.Name("glob"), "glob" | "iglob"), [path, *_]):
                return _unescape(self._operand(path))
            case ast.Call(ast.Attribute(path, "glob" | "rglob"), [pattern]):
                depth = "**" if callee == "rglob" else ""
                return posixpath.join(self._operand(path), depth, _unescape(self._operand(pattern)))
            case ast.Call(_, [ast.Name(package) | ast.Constant(str(package))]) if callee == "files":
                is_own = package in ("__package__", "__name__")  # This is `importlib.resources.files`.
                return _parent(self._evaluate(ast.Name("__file__"))) if is_own else package.replace(".", "/")
            case ast.Call(function, [_, *_] as parts) if callee == "Path" or ast.unparse(function) in _JOINS:
                return posixpath.join(*map(self._operand, parts), "")
        if callee == "dirname":
            return _parent(self._operand(_subject(call)))
        if callee in _LISTS:
            return posixpath.join(self._operand(_subject(call)), "*")
        return self._operand(_subject(call)) if callee in _SAME_PATH else "*"


def _unescape(text: str) -> str:
    """For a string whose wildcards the code means as such."""
    return re.sub(r"\[([*?[])\]", r"\1", text)


def _parent(path: str, levels: int = 1) -> str:
    return "*" if path == "*" else posixpath.join(path, *[".."] * levels)


def _callee(call: ast.Call) -> str:
    return getattr(call.func, "attr", None) or getattr(call.func, "id", "")


def _subject(call: ast.Call) -> ast.AST:
    """The path in `open(path, "w")` or `os.listdir(path)`, and in `path.open("w")` or `path.write_text(text)`."""
    match call:
        case ast.Call(ast.Attribute(path, "open" | "write_text" | "write_bytes")) | ast.Call(ast.Attribute(path), []):
            return path
    return call.args[0] if call.args else call.func


def _is_write(call: ast.Call) -> bool:
    if _callee(call) != "open":
        return _callee(call) in _WRITES
    arguments = [*call.args, *(keyword.value for keyword in call.keywords)]
    return any(isinstance(mode, ast.Constant) and re.fullmatch("[wax][bt+]*", str(mode.value)) for mode in arguments)


def _extends_import_path(call: ast.Call) -> bool:
    return _callee(call) in ("insert", "append") and ast.unparse(call.func).startswith("sys.path.") and bool(call.args)


def _is_main_guard(node: ast.stmt) -> bool:
    return isinstance(node, ast.If) and ast.unparse(node.test) == "__name__ == '__main__'" and not node.orelse


def _assigned_once(nodes: list[ast.AST]) -> dict[str, ast.expr]:
    """The value of each variable that has only one in the whole module."""
    bindings = Counter[str]()
    values = {}
    for node in nodes:
        match node:
            case ast.Name(name, ast.Store()) | ast.arg(name):
                bindings[name] += 1
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                values[name] = value
    return {name: value for name, value in values.items() if bindings[name] == 1}
