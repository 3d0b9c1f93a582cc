"""A stand-in for the hub on loopback, which serves one folder as the repository `NAME`."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

from huggingface_hub import constants

NAME, COMMIT = "owner/tiny", "1" * 40


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server.hub, self.path.partition("?")[0]
        hub.requests.append(path)
        if hub.busy and (status := hub.busy.pop(0)):
            self.reply(status, b"", hub.busy_headers)
        elif NAME not in path:
            self.reply(404, b"", {"X-Error-Code": "RepoNotFound"})
        elif path in (f"/api/models/{NAME}/revision/main", f"/api/models/{NAME}/revision/{COMMIT}"):
            files = [{"rfilename": str(f.relative_to(hub.folder))} for f in hub.folder.rglob("*") if f.is_file()]
            self.reply(200, json.dumps({"id": NAME, "sha": COMMIT, "siblings": files}).encode(), {})
        elif not (name := path.partition(f"/resolve/{COMMIT}/")[2] or path.partition("/resolve/main/")[2]):
            self.reply(404, b"", {"X-Error-Code": "RevisionNotFound"})
        elif hub.gated:
            self.reply(403, b"", {"X-Error-Code": "GatedRepo"})
        elif not (hub.folder / name).exists():
            self.reply(404, b"", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT})
        else:
            content = (hub.folder / name).read_bytes()
            if self.command == "GET" and (span := self.headers["Range"]):
                first, last = map(int, span.removeprefix("bytes=").split("-"))
                hub.ranged_bytes += last + 1 - first
                return self.reply(206, content[first : last + 1], {})
            hub.downloads += [name] * (self.command == "GET")
            self.reply(200, content, {"ETag": hashlib.sha1(content).hexdigest(), "X-Repo-Commit": COMMIT})

    do_HEAD = do_GET

    def reply(self, status, content, headers):
        self.send_response(status)
        for key, value in {**headers, "Content-Length": len(content)}.items():
            self.send_header(key, str(value))
        self.end_headers()
        self.wfile.write(content if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


@contextmanager
def serving(folder, cache, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.hub = SimpleNamespace(folder=folder, requests=[], downloads=[], ranged_bytes=0, gated=False)
        # The status of each of the next requests, with None for one that is served.
        server.hub.busy, server.hub.busy_headers = [], {}
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        yield server.hub
        server.shutdown()
