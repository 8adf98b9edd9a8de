"""Tables and figures, as real pdflatex sets them."""

from pathlib import Path
from xml.etree import ElementTree

import pypdf
import pytest

import offline_rl
from offline_rl._report.render import latex
from offline_rl._schema.dataset_ids import EMBEDDED_ID
from tests.support.results import A, compiled, dataset, make_seeds

pytestmark = pytest.mark.latex
FIGURES = ("aggregates", "profiles", "curves")


def fonts_of(page):
    return {font.get_object()["/Subtype"] for font in page["/Resources"]["/Font"].values()}


def test_table_and_figures_compile_into_a_paper(cli):
    for name in (r"[IQL] & co_1 50% #2 {$\x$} ~^", 'Bç--β=0.9 <"Größe"> | 学 `a`'):
        make_seeds([1], method=name, data=A, tuned={"expectile": 0.9})
        make_seeds([2], method=name, data=dataset("unreferenced"))

    done = cli("report", "runs", "--out", "table.tex", "--figures", "figures", "--title", "R&D_1").ok()

    assert "(U+5B66)" in done.err
    pictures = "".join(rf"\par\includegraphics[width=\linewidth]{{figures/{name}}}" for name in FIGURES)
    text = compiled(r"\input{table}" + pictures)
    for words in ("R&D", "50% #2", "is tuned for each dataset", "Mean, normalised", "Performance profiles", "Updates"):
        assert words in text
    assert "/Type3" not in fonts_of(pypdf.PdfReader("paper.pdf").pages[0])
    for name in FIGURES:
        (page,) = pypdf.PdfReader(f"figures/{name}.pdf").pages
        assert not page.images
        assert "50% #2" in " ".join(page.extract_text().split())
        assert "/Type3" not in fonts_of(page)
        assert not ElementTree.parse(f"figures/{name}.svg").findall(".//{*}image")


@pytest.mark.parametrize("long", [False, True])
def test_long_table_with_any_character_compiles_with_booktabs_alone(long):
    codes = {*range(33, 0x180), *range(0x2010, 0x2027), 0x416, 0x1F600, *latex._MACROS}
    characters = "".join(map(chr, sorted(codes)))
    for index in range(45):
        make_seeds([-index, 1e-9], method="*["[index % 2] + characters[10 * index : 10 * index + 10])

    offline_rl.report("runs", out="table.tex", long=long)

    assert len(characters) <= 450
    assert Path("table.tex").read_text().isascii()
    assert compiled(r"\input{table}", "booktabs").count(EMBEDDED_ID) >= (45 if long else 2)
