"""A web server, a Hub and a Google Cloud Storage, each as much as Baton's clients ask of it, on loopback."""

import base64
import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit


class Web(BaseHTTPRequestHandler):
    """Serves `server.files`. Each of `server.faults` spoils one request for a file's content."""

    def log_message(self, *_):
        pass

    def do_GET(self):
        url = urlsplit(self.path)
        self.route(unquote(url.path).lstrip("/"), {key: values[0] for key, values in parse_qs(url.query).items()})

    do_HEAD = do_POST = do_GET

    def route(self, path, query):
        self.send_file(self.server.files.get(path))

    def send_json(self, value, status=200, **headers):
        self.send(status, json.dumps(value).encode(), {"Content-Type": "application/json", **headers})

    def send_file(self, content, **headers):
        if content is None:
            self.send_json({"error": "not found"}, 404, **{"X-Error-Code": "EntryNotFound"})
            return
        fault = self.server.faults.pop(0) if self.server.faults and self.command == "GET" else None
        if isinstance(fault, int):
            self.send_json({"error": "try again"}, fault)
            return
        status, headers["ETag"] = 200, f'"{hashlib.sha1(content).hexdigest()}"'
        if self.server.ranges and (wanted := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))):
            headers["Content-Range"] = f"bytes {wanted[1]}-{min(int(wanted[2]), len(content) - 1)}/{len(content)}"
            status, content = 206, content[int(wanted[1]) : int(wanted[2]) + 1]
        self.send(status, content, headers, cut=fault == "cut")

    def send(self, status, content, headers, cut=False):
        self.send_response(status)
        for name, value in {"Content-Length": str(len(content)), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content[: len(content) // 2] if cut else content)


class Storage(Web):
    """One bucket, called `bucket`."""

    def route(self, path, query):
        def described(name):
            content = self.server.files[name]
            digest = hashlib.md5(content).hexdigest()
            return {
                "kind": "storage#object",
                "bucket": "bucket",
                "name": name,
                "size": str(len(content)),
                "etag": digest,
            }

        name = path.partition("/b/bucket/o")[2].lstrip("/")
        if query.get("alt") == "media":
            self.send_file(self.server.files.get(name))
        elif path.rstrip("/").endswith("/b/bucket/o"):
            names = [each for each in self.server.files if each.startswith(query.get("prefix", ""))]
            self.send_json({"kind": "storage#objects", "items": list(map(described, names))})
        elif name in self.server.files:
            self.send_json(described(name))
        else:
            self.send_json({"error": {"code": 404, "message": "Not Found"}}, 404)


class Hub(Web):
    """One dataset, `owner/name`. `server.files` has each commit's files, and `server.branches` names commits."""

    def route(self, path, query):
        found = re.fullmatch(
            r"(?:api/)?datasets/owner/name(?:/(revision|tree|paths-info|resolve)/([^/]+)/?(.*))?", path
        )
        commit = found and self.server.branches.get(found[2] or "main", found[2])
        if commit not in self.server.files:
            self.send_json(
                {"error": "not found"}, 404, **{"X-Error-Code": "RevisionNotFound" if found else "RepoNotFound"}
            )
            return
        files, (action, _, inner) = self.server.files[commit], found.groups()
        entries = [
            {"type": "directory", "path": name, "oid": "0"} for name in {n.rpartition("/")[0] for n in files} - {""}
        ]
        entries += [
            {"type": "file", "path": n, "size": len(c), "oid": hashlib.sha1(c).hexdigest()} for n, c in files.items()
        ]
        if action == "resolve":
            self.send_file(files.get(inner), **{"X-Repo-Commit": commit})
        elif action == "tree":
            deep = query.get("recursive", "").lower() == "true"
            below = [each for each in entries if each["path"].startswith(f"{inner}/".lstrip("/"))]
            self.send_json([each for each in below if deep or each["path"].rpartition("/")[0] == inner])
        elif action == "paths-info":
            asked = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())["paths"]
            self.send_json([each for each in entries if each["path"] in asked])
        else:
            self.send_json({"id": "owner/name", "sha": commit, "siblings": [{"rfilename": name} for name in files]})


class ModelHub(Web):
    """One model repository, `owner/name`. `server.private` is None until it is created.

    `server.commits` lists each commit's operations. A commit that adds a file in `server.refused` fails as a whole.
    """

    def route(self, path, query):
        server, body = self.server, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.headers.get("Authorization") != "Bearer a-token":
            self.send_json({"error": "Invalid credentials"}, 401)
        elif path == "api/repos/create":
            exists, request = server.private is not None, json.loads(body)
            server.private = (
                server.private if exists else request.get("private") or request.get("visibility") == "private"
            )
            self.send_json({"url": f"{server.url}/owner/name"}, 409 if exists else 200)
        elif "/preupload/" in path:
            modes = {"uploadMode": "regular", "shouldIgnore": False}
            self.send_json({"files": [{"path": file["path"], **modes} for file in json.loads(body)["files"]]})
        elif "/commit/" in path:
            self.commit([json.loads(line) for line in body.splitlines()][1:])  # The first line is the message.
        elif "/tree/" in path:
            self.send_json([{"type": "file", "path": name, "size": 0, "oid": "0"} for name in server.files])
        else:
            self.send_json({"id": "owner/name", "sha": "0" * 40, "private": server.private})

    def commit(self, lines):
        server = self.server
        operations = [(line["key"], line["value"]["path"]) for line in lines]
        if any(("file", name) in operations for name in server.refused):
            self.send_json({"error": "Storage limit reached"}, 400)
            return
        server.commits.append(operations)
        for line in lines:
            if line["key"] == "file":
                server.files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            elif line["key"] == "deletedFile":
                del server.files[line["value"]["path"]]
        self.send_json({"commitUrl": f"{server.url}/owner/name/commit/{'0' * 40}", "commitOid": "0" * 40})


@contextmanager
def serving(handler, files, **more):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        vars(server).update({"files": files, "faults": [], "ranges": True, **more})
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
