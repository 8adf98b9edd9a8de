"""The report as a PDF. It needs no browser, which a login node rarely has."""

import io
from collections.abc import Sequence
from html import escape
from pathlib import Path
from typing import Any

import matplotlib
from reportlab import platypus
from reportlab.lib.enums import TA_RIGHT
from reportlab.lib.pagesizes import A4
from reportlab.lib.styles import ParagraphStyle
from reportlab.pdfbase import pdfmetrics
from reportlab.pdfbase.ttfonts import TTFont

from offline_rl._config.messages import printable
from offline_rl._report.blocks import Block, Chart, Heading, Table, Text

MARGIN = 36
WIDTH = A4[0] - 2 * MARGIN - 12
PLAIN, BOLD, MONO = "DejaVuSans", "DejaVuSans-Bold", "DejaVuSansMono"
CELL_SIZE, CELL_PADDING = 6.8, 3


def as_pdf(blocks: Sequence[Block], title: str) -> bytes:
    for font in (PLAIN, BOLD, MONO):  # matplotlib ships these, and they cover more than PDF's own fonts.
        pdfmetrics.registerFont(TTFont(font, Path(matplotlib.get_data_path(), "fonts", "ttf", f"{font}.ttf")))
    output = io.BytesIO()
    margins = dict.fromkeys(("leftMargin", "rightMargin", "topMargin", "bottomMargin"), MARGIN)
    story = []
    for block, previous in zip(blocks, [None, *blocks], strict=False):
        if isinstance(block, Heading) and not isinstance(previous, Heading):
            story.append(platypus.CondPageBreak(110))
        story.append(_flowable(block))
    platypus.SimpleDocTemplate(output, pagesize=A4, title=printable(title), **margins).build(story)
    return output.getvalue()


def _paragraph(text: str, font: str, size: float, **style: Any) -> Any:
    return platypus.Paragraph(
        escape(printable(text)), ParagraphStyle("", fontName=font, fontSize=size, leading=1.35 * size, **style)
    )


def _flowable(block: Block) -> Any:
    match block:
        case Heading(text, level):
            return _paragraph(
                text, BOLD, {1: 16, 2: 11.5, 3: 8.5}[level], spaceBefore=12, spaceAfter=5, keepWithNext=level == 3
            )
        case Text(text, True):
            return _paragraph(text, PLAIN, 7.5, backColor="#fff4dc", borderPadding=3, spaceBefore=8)
        case Text(text):
            return _paragraph(text, PLAIN, 7.5, textColor="#505050", spaceBefore=3)
        case Chart(figure):
            image = io.BytesIO()
            figure.savefig(image, format="png", dpi=170)
            return platypus.Image(image, WIDTH, WIDTH * figure.get_figheight() / figure.get_figwidth())
    assert isinstance(block, Table)
    return _table(block)


def _table(table: Table) -> Any:
    def font(row: int, column: int) -> str:
        return BOLD if row == 0 else MONO if column in table.code else PLAIN

    cells, wanted = [], [0.0] * len(table.header)
    for row, texts in enumerate([table.header, *table.rows]):
        cells.append([
            _paragraph(text, font(row, column), CELL_SIZE, alignment=TA_RIGHT if column in table.numbers else 0)
            for column, text in enumerate(texts)
        ])  # fmt: skip
        for column, text in enumerate(texts):
            unbroken = max(text.split(), key=len, default="") if row == 0 else text
            width = pdfmetrics.stringWidth(unbroken, font(row, column), CELL_SIZE) + 2 * CELL_PADDING + 2
            wanted[column] = max(wanted[column], width)
    style = [
        ("VALIGN", (0, 0), (-1, -1), "TOP"),
        ("LINEBELOW", (0, 0), (-1, -1), 0.4, "#dddddd"),
        ("LINEBELOW", (0, 0), (-1, 0), 0.9, "#1c1c1c"),
        *((side, (0, 0), (-1, -1), CELL_PADDING) for side in ("LEFTPADDING", "RIGHTPADDING")),
    ]
    return platypus.LongTable(cells, _fitted(wanted), style=style, repeatRows=1)


def _fitted(wanted: list[float]) -> list[float]:
    """Narrow columns get what they want, and the wide ones share the rest."""
    left, widths = WIDTH, list(wanted)
    for rank, column in enumerate(sorted(range(len(wanted)), key=wanted.__getitem__)):
        widths[column] = min(wanted[column], left / (len(wanted) - rank))
        left -= widths[column]
    return [width + left / len(widths) for width in widths]
