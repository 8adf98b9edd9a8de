"""Enough of W&B's server for the real client to start, resume and upload runs; and a reader for offline files."""

import gzip
import json
import subprocess
import sys

from tests.support.loopback import Loopback


class WandbServer(Loopback):
    """`fault` is None, `hang` (nothing answers), `hang-api` (only the home page does) or an HTTP status for the API."""

    def __init__(self):
        super().__init__()
        self.fault = None
        self.refuses_rows = False
        self.delay = 0
        self.refused_projects = set()
        self.runs = {}
        self.history = {}

    def steps(self, run_id):
        return [row["step"] for _, row in sorted(self.history.get(run_id, {}).items())]

    def answer(self, request):
        if self.fault == "hang" or (self.fault == "hang-api" and request.command != "HEAD"):
            return self.closing.wait(120)
        self.closing.wait(self.delay)
        if request.command != "POST":
            return request.reply(200, {})
        if self.fault:
            return request.reply(self.fault, {})
        zipped = request.headers.get("Content-Encoding") == "gzip"
        try:
            body = json.loads(gzip.decompress(request.body) if zipped else request.body)
        except ValueError:
            return request.reply(200, {})
        if request.path.endswith("/file_stream"):
            if self.refuses_rows:
                return request.reply(429, {})
            chunk = (body.get("files") or {}).get("wandb-history.jsonl", {"offset": 0, "content": []})
            rows = self.history.setdefault(request.path.split("/")[-2], {})
            rows.update(enumerate(map(json.loads, chunk["content"]), chunk["offset"]))
            return request.reply(200, {"exitcode": None, "limits": {}})
        if (body.get("variables") or {}).get("project") in self.refused_projects:
            return request.reply(403, {})
        request.reply(200, {"data": self.graphql(body.get("query", ""), body.get("variables") or {})})

    def graphql(self, query, variables):
        name = variables.get("name") or variables.get("id")
        project = {"id": "p", "name": variables.get("project") or "p", "entity": {"id": "e", "name": "team"}}
        if "upsertBucket" in query:
            run = self.runs.setdefault(name, {})
            run.update({key: value for key, value in variables.items() if value is not None})
            bucket = {"id": name, "name": name, "displayName": run.get("displayName"), "project": project}
            return {"upsertBucket": {"bucket": bucket | {"historyLineCount": len(self.steps(name))}, "inserted": True}}
        if "historyTail" in query:
            return {"model": project | {"bucket": self.resume_status(name) if name in self.runs else None}}
        if "viewer" in query:
            return {"viewer": {"id": "u", "entity": "team", "username": "user", "teams": {"edges": []}}}
        if "createRunFiles" in query:
            files = [{"name": file, "uploadUrl": f"{self.url}/upload"} for file in variables["files"]]
            return {"createRunFiles": {"runID": "r", "uploadHeaders": [], "files": files}}
        return {}

    def resume_status(self, name):
        rows = [row for _, row in sorted(self.history.get(name, {}).items())]
        return {
            "id": name,
            "name": name,
            "config": self.runs[name].get("config", "{}"),
            "wandbConfig": '{"t": 1}',
            "summaryMetrics": json.dumps(rows[-1] if rows else {}),
            "historyLineCount": len(rows),
            "historyTail": json.dumps([json.dumps(row) for row in rows[-1:]]),
            "eventsLineCount": 0,
            "eventsTail": "[]",
            "logLineCount": 0,
            "tags": [],
        }


def wandb_cli(*arguments):
    command = [sys.executable, "-m", "wandb", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=True, stdin=subprocess.DEVNULL).stdout


def offline_rows(run, keys="step"):
    """Every row in a run's offline W&B files, as W&B's own tool reads them."""
    return [
        row
        for folder in sorted(run.glob("wandb/offline-run-*"))
        for row in json.loads(wandb_cli("leet", "history", folder, "--keys", keys, "--limit", 10_000))["rows"]
    ]
