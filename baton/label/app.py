"""The page's files, and the requests that it makes."""

import threading
from importlib.resources import files
from typing import Annotated, Any
from urllib.parse import urlsplit

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, ConfigDict, StrictInt, StringConstraints

from baton.label.queue import LabelQueue
from baton.serve.server import APIError
from pipeline.core.errors import BatonError, UsageError

# They hold no data, so they need no key.
PAGES = {
    "/": ("page.html", "text/html"),
    "/page.css": ("page.css", "text/css"),
    "/page.js": ("page.js", "text/javascript"),
}

_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


class Visit(BaseModel):
    model_config = ConfigDict(extra="forbid")

    rater: Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=80, pattern=r"^\P{Cc}*$")]
    samples: str | None = None  # What the page was showing. The server may since have been started on others.


class Answer(Visit):
    samples: str
    item: StrictInt
    ranks: list[StrictInt] | None


def _from_this_page(request: Request) -> None:
    """Another site's form cannot send JSON, and its script has to say where it comes from."""
    origin = request.headers.get("origin")
    if origin is not None and urlsplit(origin).netloc != request.headers.get("host"):
        raise APIError(403, "Only this server's own page may post here.")
    if not request.headers.get("content-type", "").startswith("application/json"):
        raise APIError(415, "Send application/json.")


def label_app(queue: LabelQueue, title: str, digest: str, rater: str | None) -> FastAPI:
    app, turn = FastAPI(openapi_url=None), threading.Lock()
    api = APIRouter(prefix="/api", dependencies=[Depends(_from_this_page)])

    def view(visit: Visit, number: int | None = None) -> dict[str, Any]:
        with turn:
            return queue.view(visit.rater, number) | {"title": title, "samples": digest}

    def same_samples(visit: Visit) -> None:
        if visit.samples not in (None, digest):
            raise APIError(409, "The server now has other samples, so that was not saved. Reload the page.")

    @api.post("/rater")
    def default_rater() -> dict[str, str | None]:
        return {"rater": rater}

    @api.post("/next")
    def show(visit: Visit) -> dict[str, Any]:
        return view(visit)

    @api.post("/judge")
    def judge(answer: Answer) -> dict[str, Any]:
        same_samples(answer)
        queue.judge(answer.rater, answer.item, answer.ranks)
        return view(answer)

    @api.post("/undo")
    def undo(visit: Visit) -> dict[str, Any]:
        same_samples(visit)
        return view(visit, queue.undo(visit.rater))

    def page(request: Request) -> Response:
        name, kind = PAGES[request.url.path]
        return Response(files(__package__).joinpath(name).read_bytes(), media_type=kind, headers=_HEADERS)

    app.include_router(api)
    for path in PAGES:
        app.get(path)(page)
    for kind in (APIError, RequestValidationError, BatonError, OSError):
        app.add_exception_handler(kind, _refuse)
    return app


async def _refuse(_: Request, error: Exception) -> Response:
    match error:
        case APIError():
            return error.response()
        case RequestValidationError():
            return APIError(400, f"{error.errors()[0]['loc'][-1]}: {error.errors()[0]['msg']}.").response()
        case UsageError() if error.exit_status == 2:
            return APIError(400, str(error)).response()
    return APIError(500, f"The store failed, so nothing was saved: {error}").response()
