"""Users' text stays text in every format."""

import csv
from pathlib import Path

import pytest

import offline_rl
from offline_rl._schema.manifest import Reference
from tests.support.results import make_run, opened, pdf_text

AWKWARD = """=1+1 <script>alert(1)<!-- "a" 'b' $(x) $\\y$ & _z_ | 50%"""


@pytest.fixture(autouse=True)
def runs(isolated):
    data = {"reference": Reference(low=0, high=1, name=AWKWARD), "environment": {"id": AWKWARD}}
    make_run([1, -2], name=AWKWARD, data=data)
    make_run([1], state="failed", reason=AWKWARD, seed=1, data=data)


def test_page_and_pdf_show_it_as_written(browser):
    offline_rl.report("runs", title=AWKWARD, pdf=True)
    assert opened(browser).count(AWKWARD) == 6
    assert browser.title() == AWKWARD
    assert AWKWARD in pdf_text()


def test_tables_escape_it():
    offline_rl.report("runs", out=["t.csv", "t.md", "t.tex"], title=AWKWARD)
    (row,) = csv.DictReader(Path("t.csv").read_text().splitlines())
    assert (row["reference"], row["mean"]) == (f"'{AWKWARD}", "-2.0")
    assert r"\<script\>alert(1)\<!--" in Path("t.md").read_text()
    assert r"\& \_z\_ \ensuremath{|} 50\%" in Path("t.tex").read_text()
