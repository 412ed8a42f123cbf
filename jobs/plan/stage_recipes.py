"""One stage's part of a recipe, as its manifests record it.

This works on a recipe's document, and never parses it: the files that it names may be gone by the time it is read.
"""

import re
from collections.abc import Iterable, Mapping
from itertools import chain
from typing import Any

from pipeline.config.evaluation import EVALUATIONS, NAMED_ROLES
from pipeline.config.recipe import Recipe
from pipeline.io.files import HUB
from pipeline.planning.fingerprints import TEST_BENCHMARKS, Fingerprinted
from pipeline.store import Store
from pipeline.store.details import StageRecipe
from pipeline.store.manifest import InputRef, Manifest, Origin
from pipeline.store.names import JUDGE, ArtifactRef
from pipeline.store.runs import Run
from stages import KINDS

Block = dict[str, Any]

_HUB_FILE = re.compile(rf"{HUB}datasets/([^@]+)@([0-9a-f]{{40}})/")


def record_stage(recipe: Recipe, pinned: Fingerprinted, store: Store) -> StageRecipe:
    """Return the record of a stage that is about to run."""
    files = [*pinned.files, *chain(*pinned.test_sets.values())]
    refs: dict[str, InputRef] = {}
    if pinned.stage.best:
        for evaluation in pinned.evaluations:
            files += evaluation.files
            refs |= {name: pinned.sources[name].input_ref(store) for name in evaluation.evaluation.inputs.values()}
    record = _excerpt(recipe.document, pinned.stage.name, pinned.origin, refs, [file.name for file in files])
    record.corpus = _corpus_sources(recipe.document, pinned.stage.inputs.get("corpus"))
    return record


def find_stage_recipe(manifest: Manifest, fingerprint: str, store: Store) -> StageRecipe | None:
    """Return a result's record. If its manifest has none, the earliest run that had the stage stands in."""
    if manifest.details.recipe:
        return manifest.details.recipe
    for run in reversed(store.runs()):
        header = run.header_if_intact()
        if not header:
            continue
        for name in header.stages:
            if run.stage(name).fingerprint == fingerprint:
                return _record_from_run(run, name, manifest.origin, store)
    return None


def guess_stage_recipe(manifest: Manifest) -> StageRecipe:
    """Return as much of a record as an origin shows: the files and the inputs, but not how the files were read."""
    origin = manifest.origin
    block: Block = {"kind": origin.kind.replace("own:", "FILE.py:"), "evaluate": {}}
    names: dict[str, list[str]] = {}
    for role, ref in origin.inputs.items():
        key, _, part = role.partition(".")
        if not part or part.isdecimal():
            group = names.setdefault(key, [])
            files_before = int(part or 1) - 1 - len(group)  # Among `data`, only a stored source is an input.
            group += ["FILE"] * files_before + [ref.name]
    block |= {key: group if len(group) > 1 else group[0] for key, group in names.items()}
    weights = origin.settings.get("reward_weights")
    if weights:
        block["reward"] = dict(zip(names["reward"], weights, strict=True))
    if origin.data and "data" not in names:
        block["data"] = [{"source": file.name} for file in origin.data]
    return StageRecipe(block=block)


def evaluation_data(blocks: Iterable[Block]) -> dict[str, list[Any]]:
    """Return the distinct sources of some `evaluate` blocks, by task. Their names may clash, so they are left out."""
    tasks: dict[str, list[Any]] = {}
    for block in blocks:
        for task, sources in block.items():
            if task not in EVALUATIONS or not isinstance(sources, list):
                continue
            for source in sources:
                unnamed = source if task == "benchmarks" else {key: source[key] for key in source if key != "name"}
                if unnamed not in tasks.setdefault(task, []):
                    tasks[task].append(unnamed)
    return tasks


def _record_from_run(run: Run, name: str, origin: Origin, store: Store) -> StageRecipe:
    document = run.header().redacted().recipe
    refs = _stored_refs(run, store)
    record = _excerpt(document, name, origin, refs, [file.name for file in origin.data])
    if "corpus" in origin.inputs:
        made_by = ArtifactRef.of(origin.inputs["corpus"].name).stage
        record.corpus = _corpus_sources(document, record.block.get("corpus", made_by))
    return record


def _stored_refs(run: Run, store: Store) -> dict[str, InputRef]:
    """What a run made or took from the store, by its name in the recipe."""
    header = run.header()
    outside = {ref.name: ref for ref in header.outside}
    refs = outside | {name: outside[version] for name, version in header.versions.items() if version in outside}
    for name in header.stages:
        status = run.stage(name)
        artifact = store.work(status.fingerprint).open() if status.fingerprint else None
        if artifact and status.artifact:
            refs[name] = InputRef(name=status.artifact, digest=artifact.manifest.digest, fingerprint=status.fingerprint)
    return refs


def _excerpt(
    document: Block, name: str, origin: Origin, refs: Mapping[str, InputRef], file_names: Iterable[str]
) -> StageRecipe:
    """`refs` has the inputs that its evaluations name, and `file_names` the data files that it reads."""
    block = dict(document["stages"][name])
    block["resources"] = document.get("resources", {}) | block.get("resources", {})
    kind = KINDS.get(origin.kind)
    if not (kind and kind.takes_rollout_workers):  # The recipe's top may have the key, but this stage may not.
        block["resources"].pop("rollout_workers", None)
    block["evaluate"] = _deciding_evaluation(document, block)
    evaluation_inputs = {}
    for role in NAMED_ROLES:
        if block["evaluate"].get(role) in refs:
            evaluation_inputs[role] = refs[block["evaluate"][role]]
    used = {ref.name for ref in (*origin.inputs.values(), *evaluation_inputs.values())}
    used.add(block["evaluate"].get("judge"))
    commits = {match.groups() for match in map(_HUB_FILE.match, file_names) if match}
    return StageRecipe(
        block=_with_commits(block, commits),
        judges={judge: keys for judge, keys in document.get("judges", {}).items() if JUDGE + judge in used},
        test_sets=_with_commits(_test_sets(document, origin), commits) if block.get("decontaminate") is True else {},
        evaluation_inputs={role: ref.model_dump() for role, ref in evaluation_inputs.items()},
        trust_remote_code=document.get("trust_remote_code", False),
    )


def _deciding_evaluation(document: Block, block: Block) -> Block:
    """The part of `evaluate` by which `best` picks a checkpoint. No other evaluation affects the weights."""
    if not block.get("best"):
        return {}
    merged = document.get("evaluate", {}) | block.get("evaluate", {})
    task = block["best"].split()[-1].partition(".")[0]
    if task not in EVALUATIONS:
        return {key: merged[key] for key in ("every",) if key in merged}
    unused = {*EVALUATIONS, *NAMED_ROLES, "corpus"} - {task, *EVALUATIONS[task].roles}
    evaluate = {key: value for key, value in merged.items() if key not in unused}
    variables = document.get("chat_template_kwargs", {}) | block.get("chat_template_kwargs", {})
    if variables:
        evaluate["chat_template_kwargs"] = variables | evaluate.get("chat_template_kwargs", {})
    return evaluate


def _test_sets(document: Block, origin: Origin) -> dict[str, list[Any]]:
    tasks = evaluation_data(block.get("evaluate", {}) for block in (document, *document["stages"].values()))
    return {task: data for task, data in tasks.items() if task != "benchmarks" or TEST_BENCHMARKS in origin.settings}


def _corpus_sources(document: Block, corpus: str | None) -> list[Block]:
    """A corpus is cached whatever its sources' names and weights, so its own manifest may have other ones."""
    sources = document["stages"].get(corpus, {}).get("data", [])
    return [{"name": source.get("name"), "weight": source.get("weight")} for source in sources]


def _with_commits(value: Any, commits: set[tuple[str, ...]]) -> Any:
    """Copy a part of a recipe, with each Hub dataset at the commit that was read."""
    if isinstance(value, list):
        return [_with_commits(item, commits) for item in value]
    if not isinstance(value, dict):
        return value
    source = value.get("source")
    if not isinstance(source, str) or not source.startswith(HUB):
        return {key: _with_commits(item, commits) for key, item in value.items()}
    path = source.removeprefix(HUB).removeprefix("datasets/") + "/"
    found = [commit for repository, commit in commits if path.startswith(f"{repository}/")]
    return value | {"revision": found[0]} if len(found) == 1 else value
