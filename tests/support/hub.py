"""As much of the Hugging Face hub as its client needs for a snapshot, on loopback."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

MODEL = "tests/tiny"


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.refs, self.commits = f"http://127.0.0.1:{self.server_port}", {}, {}
        self.gated, self.weights_may_go = False, threading.Event()
        self.weights_may_go.set()
        self.weights_asked_for = threading.Event()

    def environment(self, home):
        return {"HF_ENDPOINT": self.url, "HF_HOME": str(home), "HF_HUB_OFFLINE": "0"}

    def push(self, folder, ref="main"):
        commit = self.refs[ref] = f"{len(self.commits) + 1:040x}"
        self.commits[commit] = {path.name: path.read_bytes() for path in folder.iterdir()}
        return commit


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path.removeprefix("/api/models")
        if not path.startswith(f"/{MODEL}/"):
            return self._send(404, X_Error_Code="RepoNotFound")
        verb, revision, *name = path.removeprefix(f"/{MODEL}/").split("/")
        if (commit := hub.refs.get(revision, revision)) not in hub.commits:
            return self._send(404, X_Error_Code="RevisionNotFound")
        files = hub.commits[commit]
        ids = {name: hashlib.sha1(data).hexdigest() for name, data in files.items()}
        if verb != "resolve":
            tree = [{"type": "file", "path": n, "size": len(files[n]), "oid": ids[n]} for n in ids]
            siblings = [{"rfilename": each} for each in files]
            info = {"id": MODEL, "sha": commit, "siblings": siblings}
            return self._send(200, json.dumps(tree if verb == "tree" else info).encode())
        if hub.gated:
            return self._send(401, X_Error_Code="GatedRepo")
        if name[0].endswith(".safetensors"):
            hub.weights_asked_for.set()
            hub.weights_may_go.wait()
        return self._send(200, files[name[0]], X_Repo_Commit=commit, ETag=ids[name[0]])

    def do_HEAD(self):
        self.do_GET()

    def _send(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in {"Content_Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def running_hub():
    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.weights_may_go.set()
            hub.shutdown()
