"""The command that serves a model."""

from contextlib import suppress
from typing import Annotated, Any

from typer import Argument, Option

from baton.cli.console import out, print_json, table, tell
from baton.cli.options import Host, JsonOption, Key, ModelArgument, Port, PrecisionOption, StoreOption
from pipeline.core.errors import Damaged, UsageError
from pipeline.store import Store
from pipeline.store.inputs import find_input
from pipeline.store.manifest import Snapshot
from pipeline.store.names import ArtifactRef

_MAX_REQUEST_BYTES = 2**14


def serve(
    model: ModelArgument,
    port: Port = 8000,
    host: Host = "127.0.0.1",
    api_key: Key = None,
    name: Annotated[str | None, Option(help="What clients call the model. By default MODEL.")] = None,
    max_batch: Annotated[int, Option(min=1, help="Replies that are decoded at once.")] = 32,
    max_queue: Annotated[int, Option(min=0, help="Replies that may wait. More get a 429.")] = 256,
    max_request_bytes: Annotated[int, Option(min=1, help="A larger request gets a 413.")] = 2**20,
    precision: PrecisionOption = None,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Serve a model through the OpenAI API, or a reward model's scores.

    Example: baton serve demo/ppo --port 8000
    """
    from baton.serve.server import Server
    from pipeline.config.inputs import PRODUCTS

    with Server.open(host, port, api_key, max_request_bytes) as server:
        if (found := find_input(model, Store.at(store))).product() not in ("base", "chat", "reward"):
            raise UsageError(f"`{model}` is {PRODUCTS[found.product()]}. Name a model.")
        from baton.serve.app import model_app
        from pipeline.models.frozen import load_for_inference, spec_of

        names = [name] if name else [model, found.name]
        app = model_app(load_for_inference(spec_of(found), precision), names, max_batch, max_queue)
        if as_json:
            print_json(
                {"url": f"{server.url}/v1", "model": names[0]}, indent=None
            )  # One line, as no end of file follows.
        else:
            tell(f"Serving {names[0]} at {server.url}/v1")
        server.serve(app)


def label(
    samples: Annotated[str | None, Argument(help="A sample stage's artifact. By default the newest.")] = None,
    rater: Annotated[str | None, Option(help="Who ranks. By default the page asks.")] = None,
    status: Annotated[bool, Option("--status", help="Only show the progress and the agreement.")] = False,
    port: Port = 8001,
    host: Host = "127.0.0.1",
    api_key: Key = None,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Serve a page on which people rank sampled replies.

    Example: baton label mine/sample
    """
    from baton.label.queue import LabelQueue
    from pipeline.data.preferences import read_items
    from pipeline.store.labels import LabelStore

    name, snapshot = _find(samples, opened := Store.at(store))
    digest = snapshot.manifest.digest
    queue = LabelQueue(read_items(snapshot), LabelStore(opened.root, digest), _instructions(name, snapshot, opened))
    if status:
        return print_json(queue.tally()) if as_json else _print_tally(queue.tally())
    from baton.label.app import PAGES, label_app
    from baton.serve.server import Server

    with Server.open(host, port, api_key, _MAX_REQUEST_BYTES, public=PAGES) as server:
        print_json({"url": server.url}, indent=None) if as_json else tell(f"Rank {name} at {server.url}. Ctrl-C stops.")
        return server.serve(label_app(queue, str(name), digest, rater))


def _find(text: str | None, store: Store) -> tuple[ArtifactRef, Snapshot]:
    if text and (reference := ArtifactRef.parse(text)):
        found = [store.open(reference)]
    else:  # It may be a recipe's name.
        found = [(name, each) for name, each in store.artifacts() if text in (None, name.name)]
    if not (found := [(name, each) for name, each in found if each.manifest.product == "samples"]):
        raise UsageError(
            f"There are no sampled replies in {text or store.root}. Run a recipe that has a `sample` stage."
        )
    return max(found, key=lambda pair: pair[1].manifest.created)


def _instructions(name: ArtifactRef, snapshot: Snapshot, store: Store) -> str:
    """As the last recipe that made or found these samples had them."""
    from stages.sample.config import SampleConfig

    written = {}
    with suppress(Damaged, StopIteration):
        run = next(each for each in store.runs(name.name) if each.stage(name.stage).fingerprint == snapshot.fingerprint)
        written = run.header().recipe["stages"][name.stage]
    return written.get("instructions", SampleConfig.model_fields["instructions"].default)


def _print_tally(tally: dict[str, Any]) -> None:
    def share(each: dict[str, Any]) -> str:
        return f"{each['agreement']:.0%} of {each['pairs']:,} pairs" if each["pairs"] else ""

    tell(
        f"{tally['ranked']:,} of {tally['items']:,} ranked." + f" Raters agree on {share(tally)}." * bool(share(tally))
    )
    if rows := [(each["rater"], str(each["ranked"]), str(each["skipped"]), share(each)) for each in tally["raters"]]:
        out.print(table(("rater", "ranked", "skipped", "agrees with others"), rows))
