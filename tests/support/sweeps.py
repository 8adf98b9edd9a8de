"""Sweeps whose plans matter and whose training does not."""

import os
from pathlib import Path
from unittest import mock


def prepare(cli, *arguments):
    """Submit locally, and mark each run finished instead of training it."""

    def finish(runs, **_):
        for run in runs:
            run.set_status(state="finished", step=run.settings.steps)

    with mock.patch("offline_rl._launch.local.supervise", finish):
        return cli("submit", *arguments, "--local", "--json").json()


def snapshot():
    """Every file and folder here, with the content of each file. Locks hold nothing."""
    paths = [path for path in Path().rglob("*") if path.name != ".lock" and "__pycache__" not in path.parts]
    return {path: path.is_file() and path.read_bytes() for path in paths}


def plan_of(cli, *arguments):
    runs = cli("submit", *arguments, "--dry-run", "--json").json()["runs"]
    return [(run["found"], run["start"], run["extends_from"]) for run in runs]


def dry_run(cli, *arguments, profile=None):
    """With no dataset named, it takes the preset that fetches none."""
    if not any("dataset" in str(word) for word in arguments):
        arguments += ("--preset", "published")
    if profile:
        Path("p.yaml").write_text(profile)
        arguments += ("--cluster", "p.yaml")
    return cli("submit", *arguments, "--dry-run", "--json").json()


def put_on_path(monkeypatch, name, script):
    folder = Path("bin").absolute()
    folder.mkdir(exist_ok=True)
    (folder / name).write_text(f"#!/bin/sh\n{script}\n")
    (folder / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")
