"""What a store holds that needs an artifact or a checkpoint: later results, people's rankings, and runs."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress

from pipeline.core.errors import Damaged
from pipeline.store.manifest import InputRef, Snapshot
from pipeline.store.names import ArtifactRef
from pipeline.store.runs import Run
from pipeline.store.store import Store, display_names
from pipeline.store.work import ARTIFACT, WorkDir

IsTarget = Callable[[InputRef], bool]


def descendants(store: Store, is_target: IsTarget) -> list[str]:
    """Describe each result that was made from the target, directly or not. The nearest come first."""
    results = filter(None, map(_any_result, store.work_dirs()))
    direct = []
    children: dict[str | None, list[tuple[Snapshot, str, InputRef]]] = defaultdict(list)
    for result in results:
        for role, ref in result.manifest.origin.inputs.items():
            children[ref.fingerprint].append((result, role, ref))
            if is_target(ref):
                direct.append((result, role, ref))

    names = display_names(store) if direct else {}
    described: dict[str, str] = {}
    queue = list(direct)
    while queue:
        result, role, ref = queue.pop(0)
        if result.fingerprint not in described:
            name = names.get(result.fingerprint, result.fingerprint)
            state = "" if result.location.stem == ARTIFACT else ", unfinished"
            described[result.fingerprint] = f"{name}{state} (`{role}: {ref.name}`)"
            queue += children[result.fingerprint]
    return list(described.values())


def input_digests(store: Store) -> set[str]:
    """Return the digests of all that any result was made from, even one of which only a record is left."""
    digests: set[str] = set()
    for work in store.work_dirs():
        results = [_any_result(work)]
        for slot in work.removed_slots():
            with suppress(Damaged):
                results.append(work.open(slot))
        for result in filter(None, results):
            digests.update(ref.digest for ref in result.manifest.origin.inputs.values())
    return digests


def _any_result(work: WorkDir) -> Snapshot | None:
    """A stage's artifact and checkpoints have the same inputs."""
    with suppress(Damaged):
        return work.latest()
    return None


def other_names(store: Store, name: ArtifactRef, work: WorkDir) -> list[str]:
    """Name the other stages that have the same work: by their versions, if they have finished it."""
    begun = [stage for stage, fingerprint in store.begun_stages() if fingerprint == work.fingerprint]
    versions = [version for version, record in store.versions() if record.fingerprint == work.fingerprint]
    by_stage = {(other.name, other.stage): str(other) for other in [*begun, *versions]}
    by_stage.pop((name.name, name.stage), None)
    return sorted(by_stage.values())


def rankings_of(store: Store, work: WorkDir) -> list[str]:
    artifact = _any_result(work)
    if not artifact:
        return []
    count = len(list(store.root.glob(f"labels/{artifact.manifest.digest}/[0-9]*.json")))
    return [f"{count:,} judgements by people, which are of use only with these very samples"] if count else []


def unfinished_runs(store: Store, is_target: IsTarget) -> Iterator[str]:
    """Describe each recipe's last run, if it began from the target and has yet to end."""
    seen = set()
    for run in store.runs():
        header = None if run.name in seen else run.header_if_intact()
        seen.add(run.name)
        if header and any(map(is_target, header.outside)) and run.status().unfinished:
            yield f"run {run.id} of {run.name}, which could not be resumed"


def unfinished_stage(work: WorkDir, step: int) -> Iterator[str]:
    """Describe a checkpoint's own stage, if that needs it in order to go on."""
    last = _any_result(work)
    if not last or last.location.stem == ARTIFACT:
        return
    if step == last.manifest.step:
        yield "its own unfinished stage, which would lose the steps since an earlier checkpoint"
    elif step == last.manifest.details.best_step:
        yield "its own unfinished stage, which would lose its best step so far"


def live_user(store: Store, fingerprint: str) -> Run | None:
    """Return a live run that makes, reuses or reads anything of this fingerprint."""
    users = {fingerprint, *store.work(fingerprint).holders()}  # A stage that shares a checkpoint holds it by its own.
    for run in store.runs():
        if run.heartbeat().state != "running":
            continue
        header = run.header()
        used = [ref.fingerprint for ref in header.outside] + [run.stage(name).fingerprint for name in header.stages]
        if users.intersection(used) or fingerprint == _about_to_resume(store, run):
            return run
    return None


def _about_to_resume(store: Store, run: Run) -> str | None:
    """A stage gets its fingerprint once it has workers, which may take hours. Until then, assume its last attempt's."""
    for name in run.header().stages:
        status = run.stage(name)
        if not status.finished:
            return None if status.fingerprint else store.last_begun(run.name, name)
    return None
