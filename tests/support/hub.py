"""A small Hugging Face hub on loopback, with one model."""

import contextlib
import hashlib
import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

MODEL = "someone/tiny"


class Hub(contextlib.AbstractContextManager):
    """`refs` maps a branch or a tag to its commits: each look-up moves it on to the next."""

    def __init__(self, home):
        self.refs, self.commits = {}, {}
        self.sent = []  # The names of the files that were asked for.
        self.stalls = {}  # By a file's name, an event that its second half waits for.
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.hub = self
        threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True).start()
        self.url, self.cache = f"http://127.0.0.1:{self._server.server_port}", home / "hub"
        self.env = {name: value for name, value in os.environ.items() if name[:3] != "HF_"}
        self.env |= {"HF_ENDPOINT": self.url, "HF_HOME": str(home), "NO_PROXY": "127.0.0.1"}

    def commit(self, folder):
        commit = hashlib.sha1(bytes(folder)).hexdigest()
        self.commits[commit] = {path.name: path.read_bytes() for path in folder.iterdir()}
        return commit

    def __exit__(self, *exception):
        self._server.shutdown()
        self._server.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server.hub
        path = urlsplit(self.path).path.removeprefix("/api/models").removeprefix(f"/{MODEL}/")
        match path.split("/"):
            case ["revision", name] if name in hub.refs:
                commits = hub.refs[name]
                commit = commits.pop(0) if len(commits) > 1 else commits[0]
                self._send(json.dumps({"id": MODEL, "sha": commit}).encode())
            case ["tree", commit] if commit in hub.commits:
                self._send(json.dumps([_entry(*f) for f in hub.commits[commit].items()]).encode())
            case ["resolve", commit, name]:
                entry = _entry(name, data := hub.commits[commit][name])
                etag = entry.get("lfs", entry)["oid"]
                hub.sent += [name] * (self.command == "GET")
                headers = {"X-Repo-Commit": commit, "ETag": f'"{etag}"'}
                self._send(data, headers, stall=hub.stalls.get(name))
            case _:
                self._send(b"", {"X-Error-Code": "RevisionNotFound"}, status=404)

    do_HEAD = do_GET

    def _send(self, body, headers=(), status=200, stall=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[: len(body) // 2])
            if stall:
                stall.wait()
            with contextlib.suppress(ConnectionError):
                self.wfile.write(body[len(body) // 2 :])

    def log_message(self, *arguments):
        pass


def _entry(name, data):
    entry = {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
    if name.endswith(".safetensors"):
        digest = hashlib.sha256(data).hexdigest()
        entry["lfs"] = {"oid": digest, "size": len(data), "pointerSize": 130}
    return entry
