"""The report as a PDF. It needs no browser, which a login node rarely has."""

import dataclasses
import io
import math
from collections.abc import Iterator, Sequence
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

from offline_rl._core.console import printable
from offline_rl._report.blocks import Block, Chart, Heading, SideBySide, Table, Text, Value
from offline_rl._report.charts import WIDTH as FIGURE_WIDTH
from offline_rl._report.charts import saved

MARGIN = 36
WIDTH = A4[0] - 2 * MARGIN - 12
TALLEST_IMAGE = A4[1] - 2 * MARGIN - 150
PLAIN, BOLD, ITALIC, MONO = "DejaVuSans", "DejaVuSans-Bold", "DejaVuSans-Oblique", "DejaVuSansMono"
CELL_SIZE, SPREAD_SIZE, CELL_PADDING = 6.8, 5.6, 3
ROWS_WITH_A_HEADING = 3
MOST_COLUMNS = 9


def as_pdf(blocks: Sequence[Block], title: str) -> bytes:
    for font in (PLAIN, BOLD, ITALIC, MONO):  # matplotlib ships these, and they cover more than PDF's own fonts.
        pdfmetrics.registerFont(TTFont(font, Path(matplotlib.get_data_path(), "fonts", "ttf", f"{font}.ttf")))
    output = io.BytesIO()
    margins = dict.fromkeys(("leftMargin", "rightMargin", "topMargin", "bottomMargin"), MARGIN)
    blocks = [part for block in blocks for part in (_in_parts(block) if isinstance(block, Table) else [block])]
    flowables, story = list(map(_flowable, blocks)), []
    for index, block in enumerate(blocks):
        if isinstance(block, Heading):
            story.append(platypus.CondPageBreak(_room_for_a_start(blocks[index:], flowables[index:])))
        story.append(flowables[index])
        if isinstance(block, Table) and block.caption:
            story.append(_flowable(Text(block.caption)))
    document = platypus.SimpleDocTemplate(output, pagesize=A4, title=printable(title), **margins)
    document.build(story, onFirstPage=_number_the_page, onLaterPages=_number_the_page)
    return output.getvalue()


def _in_parts(table: Table) -> Iterator[Table]:
    """A table that is too wide for the page goes on below, with its first column repeated."""
    count = len(table.header) - 1
    size = math.ceil(count / math.ceil(count / MOST_COLUMNS)) if count else 1
    for start in range(1, max(count, 1) + 1, size):
        kept = [0, *range(start, min(start + size, count + 1))]
        yield dataclasses.replace(
            table,
            header=[table.header[column] for column in kept],
            rows=[[row[column] for column in kept] for row in table.rows],
            numbers=[place for place, column in enumerate(kept) if column in table.numbers],
            code=[place for place, column in enumerate(kept) if column in table.code],
            caption=table.caption if kept[-1] == count else "",
        )


def _number_the_page(canvas: Any, document: Any) -> None:
    canvas.setFont(PLAIN, 7)
    canvas.drawCentredString(A4[0] / 2, MARGIN / 2, str(document.page))


def _room_for_a_start(blocks: Sequence[Block], flowables: Sequence[Any]) -> float:
    """The height of a heading and what follows it, down to the first figure or the first rows of a table."""
    height = 0.0
    for index, (block, flowable) in enumerate(zip(blocks, flowables, strict=True)):
        if index and isinstance(block, Heading) and block.level < 3:
            break
        if isinstance(block, Table):
            flowable = _table(block, ROWS_WITH_A_HEADING)
        height += flowable.getSpaceBefore() + flowable.wrap(WIDTH, A4[1])[1] + flowable.getSpaceAfter()
        if not isinstance(block, Heading | Text):
            break
    return min(height, TALLEST_IMAGE + 130)


def _paragraph(markup: str, font: str, size: float, **style: Any) -> Any:
    return platypus.Paragraph(markup, ParagraphStyle("", fontName=font, fontSize=size, leading=1.35 * size, **style))


def _markup(text: str | Value) -> str:
    if isinstance(text, str):
        return escape(printable(text))
    spread = text.spread.replace(" ", "\xa0")
    return f'{_markup(text.text)} <font name="{PLAIN}" size="{SPREAD_SIZE}" color="#505050">{escape(spread)}</font>'


def _flowable(block: Block) -> Any:
    match block:
        case Heading(text, level):
            return _paragraph(_markup(text), BOLD, {1: 16, 2: 11.5, 3: 8.5}[level], spaceBefore=12, spaceAfter=5)
        case Text(text, True):
            return _paragraph(_markup(text), PLAIN, 7.5, backColor="#fff4dc", borderPadding=3, spaceBefore=8)
        case Text(text):
            return _paragraph(_markup(text), PLAIN, 7.5, textColor="#505050", spaceBefore=3)
        case Chart(figure):
            points = min(WIDTH / FIGURE_WIDTH, TALLEST_IMAGE / figure.get_figheight())
            return platypus.Image(io.BytesIO(saved(figure, "png")), *(points * figure.get_size_inches()), hAlign="LEFT")
        case SideBySide(charts):
            flush = [(side, (0, 0), (-1, -1), 0) for side in ("LEFTPADDING", "RIGHTPADDING")]
            return platypus.Table([list(map(_flowable, charts))], style=[("VALIGN", (0, 0), (-1, -1), "TOP"), *flush])
    return _table(block, len(block.rows))


def _table(table: Table, rows: int) -> Any:
    """Of its first rows, at the widths that all of them need."""

    def font(row: int, column: int, cell: str | Value) -> str:
        if isinstance(cell, Value):
            return BOLD if cell.bold else ITALIC if cell.italic else PLAIN
        return BOLD if row == 0 else MONO if column in table.code else PLAIN

    cells, wanted = [], [0.0] * len(table.header)
    for row, texts in enumerate([table.header, *table.rows]):
        if row <= rows:
            cells.append([
                _paragraph(_markup(cell), font(row, at, cell), CELL_SIZE, alignment=TA_RIGHT * (at in table.numbers))
                for at, cell in enumerate(texts)
            ])  # fmt: skip
        for column, cell in enumerate(texts):
            text, spread = (cell.text, f" {cell.spread}") if isinstance(cell, Value) else (cell, "")
            unbroken = max(text.split(), key=len, default="") if row == 0 else text
            width = pdfmetrics.stringWidth(unbroken, font(row, column, cell), CELL_SIZE) + 2 * CELL_PADDING + 2
            wanted[column] = max(wanted[column], width + pdfmetrics.stringWidth(spread, PLAIN, SPREAD_SIZE))
    style = [
        ("VALIGN", (0, 0), (-1, -1), "TOP"),
        ("VALIGN", (0, 0), (-1, 0), "BOTTOM"),
        ("LINEBELOW", (0, 0), (-1, -1), 0.4, "#dddddd"),
        ("LINEBELOW", (0, 0), (-1, 0), 0.9, "#1c1c1c"),
        *((side, (0, 0), (-1, -1), CELL_PADDING) for side in ("LEFTPADDING", "RIGHTPADDING")),
    ]
    if table.summary_rows and rows == len(table.rows):
        style.append(("LINEABOVE", (0, -table.summary_rows), (-1, -table.summary_rows), 0.7, "#1c1c1c"))
    return platypus.LongTable(cells, _fitted(wanted), style=style, repeatRows=1, spaceBefore=4)


def _fitted(wanted: list[float]) -> list[float]:
    """Narrow columns get what they want, and the wide ones share the rest."""
    left, widths = WIDTH, list(wanted)
    for rank, column in enumerate(sorted(range(len(wanted)), key=wanted.__getitem__)):
        widths[column] = min(wanted[column], left / (len(wanted) - rank))
        left -= widths[column]
    return [width + left / len(widths) for width in widths]
