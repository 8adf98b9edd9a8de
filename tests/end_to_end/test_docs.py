import re

import nbclient
import nbformat
import pytest

from tests.support.pages import DOCS, PAGES


@pytest.mark.parametrize("page", PAGES)
def test_generated_page_matches_the_code(page):
    assert (DOCS / page).read_text() == PAGES[page](), "Run `python -m tests.support.pages`."


@pytest.mark.slow
def test_python_page_runs_as_a_notebook(tmp_path):
    cells = re.findall(r"```python\n(.*?)```", (DOCS / "python.md").read_text(), re.DOTALL)
    checks = [
        "assert len(runs) == 4",
        "assert abs(heats[q.argmax()] - 0.75) < 0.3",
        "assert ranking.policies[0].verdict == 'better'",
        "assert score.mean_return > dataset.returns.mean",
    ]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, [*cells, *checks])))
    nbclient.execute(notebook, timeout=600)
    written = {path.name for path in (tmp_path / "work").iterdir()}
    assert {"q.png", "report.html", "heater.onnx"} <= written


def test_links_between_pages_lead_somewhere():
    for page in [*DOCS.parent.glob("*.md"), *DOCS.rglob("*.md")]:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            path = page.parent / (target or page.name)
            assert path.exists(), (page, target)
            if anchor:
                headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings], (page, anchor)
