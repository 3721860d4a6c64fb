"""A hub in memory, which answers the real client's requests without a socket."""

import base64
import hashlib
import json
import re
from urllib.parse import unquote

from huggingface_hub.utils import httpx

_ROUTE = re.compile(
    r"(?:/api/models)?/(?P<name>[^/]+/[^/]+)(?:/(?P<verb>\w+)/(?P<revision>[^/]+)/?(?P<path>.*))?"
)


class FakeHub:
    """It has one repository. `commits` has the files of each commit, and `branches` each branch's last."""

    def __init__(self):
        self.commits, self.branches, self.requests = {}, {}, []
        self.commit({})

    def files(self, revision="main"):
        return self.commits[self.branches.get(revision, revision)]

    def commit(self, files, branch="main"):
        self.branches[branch] = hashlib.sha1(str(len(self.commits)).encode()).hexdigest()
        self.commits[self.branches[branch]] = files
        return self.branches[branch]

    def client(self):
        return httpx.Client(transport=httpx.MockTransport(self._answer), follow_redirects=True)

    def _answer(self, request):
        self.requests.append(request)
        path, site = request.url.raw_path.decode().partition("?")[0], f"https://{request.url.host}"
        if path == "/api/repos/create":
            asked = json.loads(request.read())
            return httpx.Response(200, json={"url": f"{site}/{asked['organization']}/{asked['name']}"})
        if path == "/api/validate-yaml" or not (route := _ROUTE.fullmatch(path)):
            return httpx.Response(200, json={})
        revision = unquote(route["revision"] or "main")
        if route["verb"] == "branch":
            self.branches.setdefault(revision, self.branches["main"])
        files, commit = self.files(revision), self.branches.get(revision, revision)
        match route["verb"]:
            case "resolve":
                return _file(request, files.get(unquote(route["path"])), commit)
            case "tree":
                answer = [
                    {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
                    for name, data in files.items()
                ]
            case "preupload":
                plain = {"uploadMode": "regular", "shouldIgnore": False}
                answer = {"files": [each | plain for each in json.loads(request.read())["files"]]}
            case "commit":
                commit = self.commit(_changed(files, request.read()), revision)
                answer = {"commitUrl": f"{site}/{route['name']}/commit/{commit}", "commitOid": commit}
            case _:
                siblings = [{"rfilename": name} for name in files]
                answer = {"id": route["name"], "sha": commit, "siblings": siblings}
        return httpx.Response(200, json=answer)


def _file(request, data, commit):
    if data is None:
        return httpx.Response(404, headers={"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
    headers = {
        "X-Repo-Commit": commit,
        "ETag": hashlib.sha1(data).hexdigest(),
        "Content-Length": str(len(data)),
    }
    return httpx.Response(200, headers=headers, content=data if request.method == "GET" else b"")


def _changed(files, lines):
    files = dict(files)
    for line in map(json.loads, lines.splitlines()):
        if line["key"] == "file":
            files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
        elif line["key"] == "deletedFile":
            del files[line["value"]["path"]]
    return files
