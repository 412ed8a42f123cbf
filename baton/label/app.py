"""The ranking page's FastAPI application: its static files and its API."""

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

# The static files hold no data, so they need no API key.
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


class RaterRequest(BaseModel):
    """The fields that identify a request's rater and samples."""

    model_config = ConfigDict(extra="forbid")

    rater: Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=80, pattern=r"^\P{Cc}*$")]
    samples: str | None = None  # The digest of the page's samples. The server may have restarted with others.


class NextRequest(RaterRequest):
    """A request for the rater's next item."""

    # Offer skipped items again. Opt-in, or a client that skips until no item is left would never finish.
    revisit: bool = False


class UndoRequest(RaterRequest):
    """A request to withdraw a judgement. Without `item` it is the rater's last, so a retry would withdraw another."""

    item: StrictInt | None = None


class JudgeRequest(NextRequest):
    """A rater's ranks for one item, or None to skip it."""

    samples: str
    item: StrictInt
    ranks: list[StrictInt] | None


def _check_same_origin(request: Request) -> None:
    """Guard against CSRF: another site's form cannot send JSON, and its script must send an Origin header."""
    origin = request.headers.get("origin")
    if origin is not None and urlsplit(origin).netloc != request.headers.get("host"):
        raise APIError(403, "Only this server's own page may post here.")
    if not request.headers.get("content-type", "").startswith("application/json"):
        raise APIError(415, "Send application/json.")


def label_app(queue: LabelQueue, title: str, digest: str, rater: str | None) -> FastAPI:
    """Build the app. `digest` identifies the samples, and `rater` is the default rater's name."""
    app = FastAPI(openapi_url=None)
    lock = threading.Lock()
    api = APIRouter(prefix="/api", dependencies=[Depends(_check_same_origin)])

    def view(body: RaterRequest, number: int | None = None) -> dict[str, Any]:
        return queue.view(body.rater, number) | {"title": title, "samples": digest}

    def check_samples(body: RaterRequest) -> None:
        if body.samples not in (None, digest):
            raise APIError(409, "The server's samples have changed, so nothing was saved. Reload the page.")

    @api.post("/rater")
    def default_rater() -> dict[str, str | None]:
        return {"rater": rater}

    @api.post("/next")
    def show(body: NextRequest) -> dict[str, Any]:
        with lock:
            return view(body, queue.next_skipped(body.rater) if body.revisit else None)

    @api.post("/judge")
    def judge(body: JudgeRequest) -> dict[str, Any]:
        check_samples(body)
        with lock:
            notice = queue.judge(body.rater, body.item, body.ranks)
            number = queue.next_skipped(body.rater, after=body.item) if body.revisit else None
            return view(body, number) | {"notice": notice}

    @api.post("/undo")
    def undo(body: UndoRequest) -> dict[str, Any]:
        check_samples(body)
        with lock:
            return view(body, queue.undo(body.rater, body.item))

    def page(request: Request) -> Response:
        name, media_type = PAGES[request.url.path]
        return Response(files(__package__).joinpath(name).read_bytes(), media_type=media_type, headers=_HEADERS)

    app.include_router(api)
    for path in PAGES:
        app.get(path)(page)
    for error_type in (APIError, RequestValidationError, BatonError, OSError):
        app.add_exception_handler(error_type, _error_response)
    return app


async def _error_response(_: Request, error: Exception) -> Response:
    match error:
        case APIError():
            return error.response()
        case RequestValidationError():
            first = error.errors()[0]
            return APIError(400, f"{first['loc'][-1]}: {first['msg']}.").response()
        case UsageError() if error.exit_status == 2:
            return APIError(400, str(error)).response()
    return APIError(500, f"The store failed, so this may not have been saved: {error}").response()
