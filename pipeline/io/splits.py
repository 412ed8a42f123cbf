"""Which files of a folder belong to which split, by the conventions of Hub datasets.

A dataset card decides, or else the files' names. `datasets` has much the same rules, but takes seconds to import and
lists a remote folder again for each of its patterns. It misses `Test.csv` and `testset.jsonl`. It also drops all but
one of a thousand books if that one's title has the word "training", so here names decide only between a training split
and a held-out one.
"""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import yaml

from pipeline.core.errors import UsageError, suggest

ALL = "all"
CARD = "README.md"

Splits = dict[str, list[str]]  # Each split's files, by their paths within the folder.
DefaultSplit = Literal["train", "test", "all"]

_KEYWORDS = {
    **dict.fromkeys(("train", "training", "trainset"), "train"),
    **dict.fromkeys(("validation", "valid", "dev", "val", "validset", "devset", "valset"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation", "testset", "evalset"), "test"),
}
_PREFERRED = {"train": ("train",), "test": ("test", "validation")}
_SEPARATORS = re.compile(r"[-._ 0-9/]")
_SHARD = re.compile(r"data/([\w.]+)-[0-9]{5}-of-[0-9]{5}[^/]*")
_FRONT_MATTER = re.compile(r"\s*---\r?\n(.*?)\n---", re.DOTALL)


class NoSuchSplit(UsageError):
    """A dataset lacks the split that is asked for."""


@dataclass(frozen=True)
class Subset:
    """The part of a dataset that a source asks for."""

    split: str | None = None
    config: str | None = None
    default: DefaultSplit = "train"  # What the source is for decides which split it means if it names none.

    @property
    def is_whole(self) -> bool:
        return (self.split or self.default) == ALL

    def choose(self, source: str, splits: Collection[str]) -> list[str]:
        """Return those of a dataset's splits that are to be read."""
        if self.split and self.split in splits:
            return [self.split]
        if self.is_whole or (not self.split and len(splits) == 1):
            return list(splits)
        wanted = [self.split] if self.split else [*_PREFERRED[self.default], "train"]
        for name in wanted:
            if name in splits:
                return [name]
        raise NoSuchSplit(f"{source} has no split `{wanted[0]}`. Set `split`. {suggest(wanted[0], [*splits, ALL])}")


def files_in_subset(source: str, subset: Subset, paths: Sequence[str], card: str, are_documents: bool) -> list[str]:
    """Choose among a folder's files. `are_documents` says that each is one text, whose name may be just a title."""
    if subset.is_whole and not subset.config:
        return list(paths)
    declared = _card_splits(source, subset.config, paths, card) or _shard_splits(paths)
    named = _named_splits(paths)
    if declared or subset.split:
        splits = declared or named
        return [path for split in subset.choose(source, splits) for path in splits[split]]

    unnamed = [path for path in paths if not _split_of(path)]
    mostly_unnamed = len(unnamed) > len(paths) / 2
    preferred = [split for split in _PREFERRED[subset.default] if split in named]
    unwanted = named.keys() - set(_PREFERRED[subset.default])
    if not unwanted or (mostly_unnamed and are_documents):
        return list(paths)
    if preferred:
        return named[preferred[0]] + (unnamed if mostly_unnamed else [])
    return unnamed or named[subset.choose(source, named)[0]]


def is_named_held_out(path: str) -> bool:
    """Whether a file or one of its folders has just the name of a held-out split, as `test.txt` has."""
    stems = [part.partition(".")[0] for part in path.lower().split("/")]
    return any(_KEYWORDS.get(stem) in ("validation", "test") for stem in stems)


def _split_of(path: str) -> str | None:
    """A folder that has just a split's name decides, and otherwise the last such word in the path."""
    path = path.lower()
    folders = path.split("/")[:-1]
    words = [word for word in _SEPARATORS.split(path) if word in _KEYWORDS]
    keywords = words + [folder for folder in folders if folder in _KEYWORDS]
    return _KEYWORDS[keywords[-1]] if keywords else None


def _grouped(pairs: Iterable[tuple[str | None, str]]) -> Splits:
    splits: Splits = {}
    for split, path in pairs:
        if split:
            splits.setdefault(split, []).append(path)
    return splits


def _named_splits(paths: Sequence[str]) -> Splits:
    return _grouped((_split_of(path), path) for path in paths)


def _shard_splits(paths: Sequence[str]) -> Splits:
    """The splits of `push_to_hub`, which may have any name, as in `data/train_sft-00000-of-00003.parquet`."""
    shards = filter(None, map(_SHARD.fullmatch, paths))
    splits = _grouped((shard[1], shard[0]) for shard in shards)
    return splits if len(splits) > 1 and any(map(_split_of, splits)) else {}


def _card_splits(source: str, config: str | None, paths: Sequence[str], card: str) -> Splits:
    """The splits of one of the card's configs. A partial download lacks some, and those do not count."""
    front_matter = _FRONT_MATTER.match(card)
    blocks = []
    try:
        if front_matter and "configs:" in front_matter[1]:
            blocks = yaml.safe_load(front_matter[1]).get("configs", [])
        configs = {str(block["config_name"]): _config_splits(block, paths) for block in blocks}
    except (yaml.YAMLError, LookupError, TypeError, AttributeError):
        raise UsageError(f"the `configs` in the {CARD} of {source} are not valid. Correct or remove them") from None
    configs = {name: splits for name, splits in configs.items() if splits}
    if config:
        if config not in configs:
            raise UsageError(f"{source} has no {CARD} with the config `{config}`. {suggest(config, configs)}")
        return configs[config]
    marked = [str(block["config_name"]) for block in blocks if block.get("default")]
    defaults = [name for name in (*marked, "default") if name in configs]
    if not defaults and len(configs) > 1:
        raise UsageError(f"{source} has several configs. Set `config` to one of {', '.join(configs)}")
    if defaults:
        return configs[defaults[0]]
    return next(iter(configs.values()), {})


def _config_splits(block: dict[str, Any], paths: Sequence[str]) -> Splits:
    from fsspec.utils import glob_translate  # fsspec is slow to import.

    folder = f"{block['data_dir'].rstrip('/')}/" if block.get("data_dir") else ""
    if not block.get("data_files"):
        inside = [path for path in paths if path.startswith(folder)]
        return _named_splits(inside) or _grouped(("train", path) for path in inside)
    pairs = []
    for entry in _as_list(block["data_files"]):
        if not isinstance(entry, dict):
            entry = {"split": "train", "path": entry}
        split = str(entry["split"])
        for pattern in _as_list(entry["path"]):
            matches = re.compile(glob_translate((folder + pattern).removeprefix("./"))).match
            pairs += [(split, path) for path in paths if matches(path)]
    return _grouped(pairs)


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
