"""Run folders with chosen returns, and reading what a report wrote."""

import functools
import hashlib
import itertools
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pypdf

import offline_rl
from offline_rl._runs.methods import NamedMethod, write_method
from offline_rl._runs.run import Run
from offline_rl._schema.dataset_ids import EMBEDDED_ID
from offline_rl._schema.manifest import Reference, Spread
from offline_rl._settings.resolve import resolve
from offline_rl._sources.fetch import fetch
from tests.conftest import require

_numbers = itertools.count()


@functools.cache
def _embedded():
    return fetch(EMBEDDED_ID).manifest


def make_run(returns, algorithm="iql", state="finished", name=None, data=None, reason=None, **overrides):
    """A run folder with chosen returns, at updates 10, 20 and so on. `method` is a name, and `tuned` what it tuned."""
    method, tuned, metrics, attempt = (overrides.pop(key, {}) for key in ("method", "tuned", "metrics", "attempt"))
    automatic = overrides.pop("automatic", ())
    dataset = _embedded().model_copy(update=data or {})
    settings = resolve(algorithm, {"steps": 20, "dataset": dataset.dataset_id} | overrides | tuned)
    run = Run.create(Path("runs") / (name or f"r{next(_numbers):04}"), settings, dataset, automatic=automatic)
    values = metrics or {"train/td_loss": 1.0, "eval/predicted_q": 30.0, "eval/discounted_return": 50.0}
    run.metrics.replace([{"step": 10 * n, "eval/return": value} | values for n, value in enumerate(returns, 1)])
    run.attempts.replace([{"step": 0, "device": "cpu", "threads": 1, "versions": {"python": "3"}} | attempt])
    run.set_status(state=state, step=10 * len(returns), reason=reason)
    if method:
        write_method(run, NamedMethod(name=method, tuned=tuned))
    return run


def make_seeds(finals, algorithm="iql", **options):
    """One run for each final return."""
    return [make_run([0, final], algorithm, seed=seed, **options) for seed, final in enumerate(finals)]


def dataset(name, reference=None, returns=None, **changes):
    """Changes to a manifest. `reference` is (low, high), and `returns` are those of its episodes."""
    changes |= {"reference": Reference(low=reference[0], high=reference[1], name="a paper")} if reference else {}
    changes |= {"returns": Spread.of(np.array(returns, dtype=float))} if returns else {}
    return {"dataset_id": name, "fingerprint": hashlib.sha256(name.encode()).hexdigest()} | changes


A = dataset("lab/a-v0", (0, 200))
B = dataset("lab/b-v0", (-100, 0))
FIVE = np.arange(-2.0, 3)  # Their standard deviation is 1.58.


def write_namesakes():
    """Two algorithms that differ in their code, and have the same file name and class name."""
    for folder in ("one", "two"):
        Path(folder).mkdir()
        source = f"from offline_rl.algorithms import BC\n\nclass Idea(BC):\n    version = {folder!r}\n"
        Path(folder, "idea.py").write_text(source)
    return ["one/idea.py:Idea", "two/idea.py:Idea"]


def scores(**options):
    return offline_rl.report("runs", out=(), **options).scores


def markdown(**options):
    """The first table as {row: {column: cell}}, and the text below it."""
    offline_rl.report("runs", out="table.md", **options)
    table, _, below = Path("table.md").read_text().partition("\n\n")
    header, _, *rows = (line[2:-2].split(" | ") for line in table.splitlines())
    return {row[0]: dict(zip(header[1:], row[1:], strict=True)) for row in rows}, below


def opened(browser, path="report.html"):
    """The page's text, after checking that it loads cleanly and needs nothing outside itself."""
    faults = []
    browser.on("console", lambda message: faults.append(message.text))
    browser.on("pageerror", faults.append)
    browser.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
    browser.on("request", lambda r: r.is_navigation_request() or r.url.startswith("data:") or faults.append(r.url))
    browser.goto(Path(path).absolute().as_uri())
    assert faults == []
    assert browser.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    assert browser.evaluate("document.scripts.length === 0 && document.documentElement.scrollWidth <= innerWidth")
    return browser.inner_text("body")


def pdf_text(path="report.pdf"):
    return " ".join(" ".join(page.extract_text() for page in pypdf.PdfReader(path).pages).split())


def compiled(body, packages="booktabs,graphicx"):
    """The text of a paper with this body, as real pdflatex sets it."""
    require(shutil.which("pdflatex"), "pdflatex (Debian: texlive-latex-recommended)")
    Path("paper.tex").write_text(
        rf"\documentclass{{article}}\usepackage{{{packages}}}\begin{{document}}{body}\end{{document}}"
    )
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "-no-shell-escape", "paper.tex"]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", stdin=subprocess.DEVNULL)
    assert done.returncode == 0, done.stdout
    assert "Float too large" not in done.stdout
    assert "Missing character" not in Path("paper.log").read_text("latin-1")
    return pdf_text("paper.pdf")
