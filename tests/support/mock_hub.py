"""The two routes of the Hugging Face hub that a download uses, served on loopback."""

import contextlib
import hashlib
import json
import re
import threading
import urllib.parse
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories = {}
        """From ids to their files, which map names to bytes."""
        self.gated = {}
        """From ids to the token that opens them."""
        self.answer = None
        """A status and a body to give for every request."""
        self.busy = []
        """A status and headers for each of the next listings."""
        self.revisions = {}
        """From an id and a commit, branch or tag to the files that `pin` kept."""
        self.obeys_ranges = True
        self.lists_sizes = True
        self.requests = []
        self.downloads = []
        self.partial_downloads = []
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def stop(self):
        self.shutdown()
        self.server_close()

    def commit(self, repository):
        return _commit(self.repositories[repository])

    def pin(self, repository, *refs):
        """Keep the present files under their commit, which is returned, and under `refs`."""
        commit = self.commit(repository)
        for revision in (commit, *refs):
            self.revisions[repository, revision] = dict(self.repositories[repository])
        return commit

    def files(self, repository, revision):
        if revision in ("main", self.commit(repository)):
            return self.repositories[repository]
        return self.revisions.get((repository, revision))


def _commit(files):
    return hashlib.sha1(repr(files).encode()).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        hub.requests.append(self.path)
        if hub.answer:
            return self._reply(*hub.answer)
        listing = re.fullmatch(
            r"/api/models/([^/]+/[^/?]+)(?:/revision/([^/?]+))?(\?.*)?", self.path
        )
        download = re.fullmatch(r"/([^/]+/[^/]+)/resolve/(\w+)/(.+)", self.path)
        repository = (route := listing or download) and route[1]
        if repository not in hub.repositories:
            return self._reply(401, headers={"X-Error-Code": "RepoNotFound"})
        if listing and hub.busy:
            status, headers = hub.busy.pop(0)
            return self._reply(status, headers=headers)
        files = hub.files(repository, urllib.parse.unquote(route[2] or "main"))
        if files is None:
            return self._reply(404, headers={"X-Error-Code": "RevisionNotFound"})
        return self._list(repository, files) if listing else self._send(repository, files, route[3])

    do_HEAD = do_GET

    def _list(self, repository, files):
        siblings = [{"rfilename": name, "size": len(content)} for name, content in files.items()]
        if not self.server.lists_sizes:
            siblings = [{"rfilename": name} for name in files]
        info = {"id": repository, "sha": _commit(files), "siblings": siblings}
        self._reply(200, json.dumps(info).encode())

    def _send(self, repository, files, name):
        hub = self.server
        token = hub.gated.get(repository)
        if token and self.headers["Authorization"] != f"Bearer {token}":
            return self._reply(401, headers={"X-Error-Code": "GatedRepo"})
        content = files.get(name)
        if content is None:
            return self._reply(404, headers={"X-Error-Code": "EntryNotFound"})
        if start := re.fullmatch(r"bytes=0-(\d+)", self.headers.get("Range", "")):
            hub.partial_downloads.append(name)
            if hub.obeys_ranges:
                return self._reply(206, content[: int(start[1]) + 1])
        elif self.command == "GET":
            hub.downloads.append(name)
        etag = hashlib.sha256(content).hexdigest()
        return self._reply(200, content, {"X-Repo-Commit": _commit(files), "ETag": etag})

    def _reply(self, status, body=b"", headers={}):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            with contextlib.suppress(ConnectionError):
                self.wfile.write(body)

    def log_message(self, *arguments):
        pass
