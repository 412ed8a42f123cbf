"""A scripted judge behind a mock of OpenAI's API, on loopback."""

import json
from email.message import Message
from typing import Any, NamedTuple

from tests.support import servers


class Request(NamedTuple):
    path: str
    headers: Message
    body: dict[str, Any]

    @property
    def reply(self):
        return json.loads(self.body["messages"][-1]["content"])["reply"]


def saying(content, finish_reason="stop"):
    return {"choices": [{"message": {"content": content}, "finish_reason": finish_reason}]}


class _Endpoint(servers.Web):
    def route(self, path, query):
        server = self.server
        request = Request(path, self.headers, json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        server.requests.append(request)
        answer = server.faults.pop(0) if server.faults else server.answer(request)
        if isinstance(answer, int):
            answer = answer, f"refused {self.headers['Authorization']}"
        if answer == "silence":
            self.rfile.read()  # Until the client gives up.
        elif isinstance(answer, tuple):
            status, message = answer
            self.send_json({"error": {"message": message}}, status, Location=server.location, **{"retry-after-ms": "1"})
        elif answer != "hang up":
            self.send_json(answer or saying(f"It is so long.\nScore: {len(request.reply) % 11}"))


def judging(answer=lambda request: None):
    """Scores a reply by its length, unless `server.faults` or `answer` gives something else.

    That may be a response's JSON, an error's status with or without its message, "silence" or "hang up".
    """
    return servers.serving(_Endpoint, {}, requests=[], answer=answer, location="")
