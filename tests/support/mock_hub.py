"""A Hugging Face hub on loopback, which serves local folders and records what was asked of it."""

import hashlib
import json
import re
import socket
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import close_session, constants

TOKEN_VARIABLES = ("HF_TOKEN", "HF_API_TOKEN", "HUGGING_FACE_HUB_TOKEN")
REPO = "acme/tiny"


class Download(NamedTuple):
    file: str
    start: int
    stop: int
    ranged: bool


class MockHub:
    def __init__(self):
        self.revisions = {}  # (repo, branch or commit) -> (commit, folder)
        self.tokens = {}  # Gated repo -> the token that opens it.
        self.downloads = []
        self.strays = []  # Other addresses that a client asked for.
        self.honours_ranges = True
        self.interfere = lambda path: None  # May return a status, headers and a body to answer with instead.
        self.has_blocked_xet = False
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.hub = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.stop()
        assert not self.strays, f"A client tried to reach {self.strays}."

    @property
    def environment(self):
        """For any client, even in another process or language. As its proxy, this hub refuses all other addresses."""
        proxies = {f"{scheme}_proxy": self.url for scheme in ("http", "https", "all")} | {"no_proxy": "127.0.0.1"}
        quiet = {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_XET_TELEMETRY_ENABLED": "0"}
        upper = {name.upper(): value for name, value in proxies.items()}
        return {"HF_ENDPOINT": self.url, "HF_HUB_OFFLINE": "0"} | proxies | upper | quiet

    def stop(self):
        self._server.shutdown()
        self._server.server_close()

    def add(self, repo, folder, *, revision="main", token=None):
        """Publish `folder`, and return its commit."""
        commit = hashlib.sha1(f"{repo} {folder}".encode()).hexdigest()
        self.revisions[repo, revision] = self.revisions[repo, commit] = (commit, folder)
        if token:
            self.tokens[repo] = token
        return commit

    def whole_files(self):
        return {download.file for download in self.downloads if not download.ranged}


@contextmanager
def only_hub(folder):
    """A hub for a client in this process, which gets an empty cache in `folder`, no token and no other network."""
    resolve = socket.getaddrinfo

    def guarded(host, port, *args, **kwargs):
        if f"http://{host}:{port}" != hub.url:
            pytest.fail(f"The client tried to reach {host}:{port}.")
        return resolve(host, port, *args, **kwargs)

    with MockHub() as hub, pytest.MonkeyPatch.context() as patch:
        for variable in TOKEN_VARIABLES:
            patch.delenv(variable, raising=False)
        for variable, value in hub.environment.items():
            patch.setenv(variable, value)
        patch.setattr(constants, "HF_HUB_CACHE", str(folder / "cache"))
        patch.setattr(constants, "HF_TOKEN_PATH", str(folder / "token"))
        patch.setattr(constants, "HF_HUB_OFFLINE", False)
        patch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        patch.setattr(socket, "getaddrinfo", guarded)
        close_session()  # A session keeps the proxies that it began with.
        try:
            yield hub
        finally:
            close_session()


def _lfs(path):
    if path.suffix != ".safetensors":
        return {}
    content = path.read_bytes()
    return {"lfs": {"sha256": hashlib.sha256(content).hexdigest(), "size": len(content), "pointerSize": 130}}


class _Handler(BaseHTTPRequestHandler):
    def do_CONNECT(self):
        self.server.hub.strays.append(self.path)
        self._reply(502, {})

    def do_GET(self):
        if urlsplit(self.path).netloc:
            return self.do_CONNECT()
        hub, path = self.server.hub, unquote(urlsplit(self.path).path)
        if reply := hub.interfere(path):
            return self._reply(*reply)
        if path == "/xet-token":
            grant = {"X-Xet-Cas-Url": f"{hub.url}/cas", "X-Xet-Access-Token": "x", "X-Xet-Token-Expiration": 2**32}
            return self._reply(
                200, grant, json.dumps({"casUrl": f"{hub.url}/cas", "accessToken": "x", "exp": 2**32}).encode()
            )
        if path.startswith("/cas"):
            return self._reply(403, {})
        info = re.fullmatch(r"/api/models/([^/]+/[^/]+)(?:/revision/(.+))?", path)
        file = re.fullmatch(r"/([^/]+/[^/]+)/resolve/([^/]+)/(.+)", path)
        match = info or file
        if not match or all(repo != match[1] for repo, _ in hub.revisions):
            return self._reply(404, {"X-Error-Code": "RepoNotFound"})
        repo, revision = match[1], match[2] or "main"
        if (repo, revision) not in hub.revisions:
            return self._reply(404, {"X-Error-Code": "RevisionNotFound"})
        commit, folder = hub.revisions[repo, revision]
        names = [str(entry.relative_to(folder)) for entry in folder.rglob("*") if entry.is_file()]
        if info:
            siblings = [{"rfilename": name} | _lfs(folder / name) for name in names]
            model = {"id": repo, "sha": commit, "pipeline_tag": "text-generation", "siblings": siblings}
            return self._reply(200, {"Content-Type": "application/json"}, json.dumps(model).encode())
        # As on the real hub, a gated model's listing is public and its files are not.
        if repo in hub.tokens and self.headers.get("Authorization") != f"Bearer {hub.tokens[repo]}":
            return self._reply(401, {"X-Error-Code": "GatedRepo"})
        if file[3] not in names:
            return self._reply(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        return self._send_file(file[3], (folder / file[3]).read_bytes(), commit)

    do_HEAD = do_GET

    def _send_file(self, name, content, commit):
        headers = {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha256(content).hexdigest()}"'}
        if self.server.hub.has_blocked_xet and name.endswith(".safetensors"):
            headers |= {"X-Xet-Hash": "a" * 64, "X-Xet-Refresh-Route": f"{self.server.hub.url}/xet-token"}
        wanted = self.server.hub.honours_ranges and re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        start, stop = (int(wanted[1]), min(int(wanted[2]) + 1, len(content))) if wanted else (0, len(content))
        if wanted:
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{len(content)}"
        if self.command == "GET":
            self.server.hub.downloads.append(Download(name, start, stop, bool(wanted)))
        self._reply(206 if wanted else 200, headers, content[start:stop])

    def _reply(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            with suppress(ConnectionError):  # A client that wanted a range hangs up on a whole file.
                self.wfile.write(body)

    def log_message(self, *_):
        pass
