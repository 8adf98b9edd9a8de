"""Serves a Minari folder as the Hugging Face Hub, with faults on request. Written from the client's source."""

import hashlib
import json
import re
import time
from urllib.parse import parse_qs, unquote, urlsplit

from tests.support.loopback import Loopback

ROUTE = re.compile(r"(?:/api)?/datasets/farama-minari/([^/]+)(?:/(tree|resolve|cdn)/[^/]+/?(.*))?")


class Hub(Loopback):
    """`faults` are used up one for each download of a large file: 500, 429, cut, corrupt, hang or no-range.

    `limits` maps part of a path to the seconds of a rate limit that the next such request meets.
    """

    def __init__(self, root):
        super().__init__()
        self.root = root
        self.faults = []
        self.also_listed = []
        self.requests = []
        self.downloads = []
        self.limits = {}
        self.limited_until = 0
        self.token = None
        self.private = False
        self.page_size = 1000

    def files(self, repository):
        top = self.root / repository
        files = {path.relative_to(top).as_posix(): path.read_bytes() for path in top.rglob("*") if path.is_file()}
        ids = [
            f"{repository}/{n.removesuffix('/data/metadata.json')}" for n in files if n.endswith("data/metadata.json")
        ]
        return files | {"namespace_metadata.json": json.dumps({"datasets": ids + self.also_listed}).encode()}

    def answer(self, request):
        self.requests.append(request.path)
        sent = request.headers.get("Authorization")
        if (sent or self.private) and sent != f"Bearer {self.token}":
            return request.reply(401, {"error": "Invalid credentials in Authorization header"})
        for part in [part for part in self.limits if part in request.path][:1]:
            self.limited_until = time.monotonic() + self.limits.pop(part)
        if (left := self.limited_until - time.monotonic()) > 0:
            return request.reply(429, {}, {"RateLimit": f'"api";r=0;t={int(left)}'})
        if request.path.startswith("/api/datasets?"):
            return request.reply(200, [{"id": f"farama-minari/{path.name}"} for path in self.root.iterdir()])
        route = ROUTE.fullmatch(unquote(urlsplit(request.path).path))
        if not route or not (self.root / route[1]).is_dir():
            return request.reply(404, {}, {"X-Error-Code": "RepoNotFound"})
        repository, action, path = route.groups()
        files = self.files(repository)
        if action is None:
            commit = hashlib.sha1(b"".join(files[name] for name in sorted(files))).hexdigest()
            return request.reply(200, {"id": f"farama-minari/{repository}", "sha": commit})
        below = [entry(name, content) for name, content in files.items() if name.startswith(f"{path}/") or not path]
        if action == "tree" and below:
            return self.page(request, below)
        if path not in files:
            return request.reply(404, {}, {"X-Error-Code": "EntryNotFound"})
        if action == "resolve" and is_large(path):
            return request.reply(302, headers={"Location": self.url + request.path.replace("/resolve/", "/cdn/")})
        self.download(request, files[path], is_large(path))

    def page(self, request, entries):
        url = urlsplit(request.path)
        start = int(parse_qs(url.query).get("cursor", [0])[0])
        stop = start + self.page_size
        link = {"Link": f'<{self.url}{url.path}?cursor={stop}>; rel="next"'} if stop < len(entries) else {}
        request.reply(200, entries[start:stop], link)

    def download(self, request, content, large):
        fault = self.faults.pop(0) if large and self.faults else None
        if fault in (500, 429):
            return request.reply(fault, {}, {"Retry-After": 1} if fault == 429 else {})
        start = 0 if fault == "no-range" else int(request.headers.get("Range", "bytes=0-")[6:-1])
        if large:
            self.downloads.append(start)
        body = bytearray(content[start:])
        request.begin(206 if start else 200, len(body))
        if fault == "corrupt":
            body[len(body) // 2] ^= 0xFF
        request.wfile.write(body[: len(body) // 2] if fault in ("cut", "hang") else body)
        if fault == "hang":
            self.closing.wait(120)


def is_large(name):
    return not name.endswith(".json")


def entry(name, content):
    listing = {"type": "file", "path": name, "size": len(content)}
    listing["oid"] = hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()
    if is_large(name):
        listing["lfs"] = {"oid": hashlib.sha256(content).hexdigest(), "size": len(content), "pointerSize": 134}
    return listing
