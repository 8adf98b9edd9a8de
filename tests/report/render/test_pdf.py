import io
from pathlib import Path

import pypdf
import pytest

from offline_rl._report.blocks import Heading, Table, Text
from offline_rl._report.render.pdf import as_pdf
from tests.support.results import pdf_text


@pytest.mark.parametrize("lines", range(40, 58, 2))
def test_heading_shares_a_page_with_what_follows_it(lines):
    section = [Heading("Section"), Text("word " * 150), Heading("Part", 3), Table(["a"], [["cell " * 200]] * 4)]

    pages = pypdf.PdfReader(io.BytesIO(as_pdf([*[Text("filler")] * lines, *section], "title"))).pages

    (text,) = [page.extract_text() for page in pages if "Section" in page.extract_text()]
    assert "Part" in text
    assert "cell" in text


def test_table_too_wide_for_the_page_goes_on_below():
    names = [f"c{column}" for column in range(11)]
    Path("wide.pdf").write_bytes(as_pdf([Table(["first", *names], [], caption="Below.")], "title"))
    assert pdf_text("wide.pdf") == "1 first c0 c1 c2 c3 c4 c5 first c6 c7 c8 c9 c10 Below."
