"""The YAML of a recipe that repeats stored results. Comments give each stage's digests, and what may differ."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from textwrap import indent
from typing import Any

import yaml

from jobs.plan.published import LocalNames
from pipeline.core.secrets import MASK, redacted
from pipeline.io.files import HUB
from pipeline.models.card import basename
from pipeline.store.details import StageRecipe
from pipeline.store.manifest import InputRef, Manifest

INEXACT = "Not all of it can be repeated exactly"

_MAX_FILES_LISTED = 100
_UPLOAD = re.compile(r"/uploads/[0-9a-f]{64}")


@dataclass
class RepeatedStage:
    """A stage that makes a stored result again."""

    name: str
    version: str  # The result's name in its store.
    block: dict[str, Any]
    manifest: Manifest
    record: StageRecipe
    caveats: list[str]  # Why it may give another result.
    files: list[InputRef] = field(default_factory=list)  # Its inputs that the recipe neither makes nor pins.
    checkpoints: set[int] = field(default_factory=set)  # The steps that it must keep.

    @property
    def seed(self) -> int:
        return self.manifest.origin.seed


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


# PyYAML writes YAML 1.1, where `1e3` and `09` are text. Recipes are read as YAML 1.2, so those need quotes.
_Dumper.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+]?\.?[0-9]"), list("-+.0123456789"))


def render_recipe(
    heading: Sequence[str], top_level: dict[str, Any], stages: Sequence[RepeatedStage], names: LocalNames | None
) -> str:
    """With `names`, no path or URL is given in full."""
    body = _dump(names.top_level(top_level) if names else top_level) + "stages:\n"
    for stage in stages:
        block = {key: value for key, value in stage.block.items() if value or key not in ("evaluate", "resources")}
        text = _comments(_facts(stage, published=bool(names)))
        text += _dump({stage.name: names.reduced(block) if names else block})
        body += "\n" + indent(text, "  ")

    notes = list(heading)
    uncertain = [stage.name for stage in stages if stage.caveats]
    if uncertain:
        notes.append(f"{INEXACT}: see the warnings at {', '.join(uncertain)}.")
    else:
        notes.append("With the same data, hardware and libraries, it gives the same bits.")
    if names:
        notes.append("Paths and URLs are reduced to their base names. Put the files beside this one.")
    elif _UPLOAD.search(body):
        notes.append("Paths under `uploads/` are the copies that `baton submit` put in the original store.")
    if MASK in body:
        notes.append(f"Replace each {MASK} with the secret that it stands for.")
    return _comments(notes) + body


def _facts(stage: RepeatedStage, published: bool) -> list[str]:
    manifest = stage.manifest
    lines = [f"{stage.version} has the digest {manifest.digest}"]
    environment = manifest.details.environment
    if environment:
        versions = ", ".join(f"{library} {version}" for library, version in environment.versions.items())
        lines.append(f"Made on {environment.hardware}, with {versions}")
    setup = manifest.details.setup
    if setup and setup.micro_batch:
        lines.append(f"Each worker had threads: {setup.threads}, micro-batch: {setup.micro_batch}")
    files = [*stage.files, *manifest.origin.data]
    for file in files[:_MAX_FILES_LISTED]:
        name = basename(file.name) if published and not file.name.startswith(HUB) else file.name
        lines.append(f"Reads {name}, with the digest {file.digest}")
    if len(files) > _MAX_FILES_LISTED:
        lines.append(f"Reads {len(files) - _MAX_FILES_LISTED:,} more files, which `baton show --json` lists")
    if stage.record.block["kind"] != manifest.origin.kind:
        lines.append(f"Its code has the digest {manifest.origin.settings['code']}")
    return lines + [f"Warning: {caveat}" for caveat in stage.caveats]


def _comments(lines: Iterable[str]) -> str:
    """A file's name may hold a line break, which would end the comment."""
    printable = ("".join(character if character.isprintable() else "?" for character in line) for line in lines)
    return "".join(f"# {redacted(line)}\n" for line in printable)


def _dump(keys: dict[str, Any]) -> str:
    return yaml.dump(redacted(keys), Dumper=_Dumper, sort_keys=False, width=120)
