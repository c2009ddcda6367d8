"""As much of the Hugging Face Hub as downloading and listing need."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote

from huggingface_hub import constants
from huggingface_hub.utils import _http

COMMIT = "c" * 40


class Hub(ThreadingHTTPServer):
    def __init__(self, monkeypatch, cache):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.repositories, self.failing, self.asked = {}, None, []
        self.token = None
        """If it is set, every repository is gated."""
        url = f"http://127.0.0.1:{self.server_port}"
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        # These two clients keep the address that they were made with, for the whole process.
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", url)
        monkeypatch.setattr("transformers.utils.hub._hf_api", None)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
        monkeypatch.setattr(_http, "time", type("NoWaits", (), {"sleep": lambda _: None}))
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def add(self, name, folder):
        """A dataset's name begins with "datasets/"."""
        files = (path for path in Path(folder).rglob("*") if path.is_file())
        self.repositories[name] = {str(f.relative_to(folder)): f.read_bytes() for f in files}

    def stop(self):
        self.shutdown()
        self.server_close()

    def __exit__(self, *_):
        self.stop()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(self.path.partition("?")[0])
        route = r"(/api)?(?:/models)?/((?:datasets/)?[^/]+/[^/]+)(?:/(\w+)/([^/]+)/?(.*))?"
        api, name, action, revision, rest = re.fullmatch(route, path).groups()
        if (files := self.server.repositories.get(name)) is None:
            return self._reply(404, {"X-Error-Code": "RepoNotFound"})
        self.server.asked.append(path)
        token = self.server.token
        if token and not api and self.headers.get("Authorization") != f"Bearer {token}":
            return self._reply(401, {"X-Error-Code": "GatedRepo"})
        if revision not in (None, "main", COMMIT):
            return self._reply(404, {"X-Error-Code": "RevisionNotFound"})
        if api and action != "tree":
            return self._reply(200, {}, json.dumps({"id": name, "sha": COMMIT}).encode())
        if api and (entries := _listing(files, rest, "recursive=true" in self.path.lower())):
            return self._reply(200, {}, json.dumps(entries).encode())
        if rest == self.server.failing:
            return self._reply(500, {})
        if api or rest not in files:
            return self._reply(404, {"X-Error-Code": "EntryNotFound"})
        data, headers = files[rest], {"ETag": hashlib.sha1(files[rest]).hexdigest()}
        if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            return self._reply(206, headers, data[int(span[1]) : int(span[2]) + 1])
        return self._reply(200, headers, data)

    do_HEAD = do_GET

    def _reply(self, status, headers, body=b""):
        self.send_response(status)
        for key, value in (
            headers | {"X-Repo-Commit": COMMIT, "Content-Length": len(body)}
        ).items():
            self.send_header(key, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def _listing(files, folder, recursive):
    entries, folder = {}, Path(folder)
    for name, data in files.items():
        for path in (Path(name), *Path(name).parents[:-1]):
            if path.parent == folder or (recursive and folder in path.parents):
                kind = "file" if path == Path(name) else "directory"
                oid = hashlib.sha1(data).hexdigest()
                entries[path] = {"type": kind, "path": str(path), "size": len(data), "oid": oid}
    return list(entries.values())
