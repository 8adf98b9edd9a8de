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
from reportlab.lib.enums import TA_LEFT, TA_RIGHT
from reportlab.lib.pagesizes import A4
from reportlab.lib.styles import ParagraphStyle
from reportlab.pdfbase.pdfmetrics import registerFont, stringWidth
from reportlab.pdfbase.ttfonts import TTFont

from offline_rl._core.console import printable
from offline_rl._report.blocks import Block, Chart, Heading, SideBySide, Table, Text, Value
from offline_rl._report.figures import PAGE_INCHES, image_bytes

# Sizes are in points.
MARGIN = 36
WIDTH = A4[0] - 2 * MARGIN - 12
TALLEST_IMAGE = A4[1] - 2 * MARGIN - 150
HEADING_SIZES = {1: 16, 2: 11.5, 3: 8.5}
CELL_SIZE = 6.8
SPREAD_SIZE = 5.6
CELL_PADDING = 3
MOST_COLUMNS = 9
# matplotlib ships these fonts, and they cover more than PDF's own.
PLAIN = "DejaVuSans"
BOLD = "DejaVuSans-Bold"
ITALIC = "DejaVuSans-Oblique"
MONO = "DejaVuSansMono"
_EVERY_CELL = ((0, 0), (-1, -1))
_HEADER = ((0, 0), (-1, 0))


def as_pdf(blocks: Sequence[Block], title: str) -> bytes:
    for font in (PLAIN, BOLD, ITALIC, MONO):
        registerFont(TTFont(font, Path(matplotlib.get_data_path(), "fonts", "ttf", f"{font}.ttf")))
    blocks = [part for block in blocks for part in _parts(block)]
    flowables = list(map(_flowable, blocks))
    story = []
    for index, block in enumerate(blocks):
        if isinstance(block, Heading):
            story.append(platypus.CondPageBreak(_opening_height(blocks[index:], flowables[index:])))
        story.append(flowables[index])
    output = io.BytesIO()
    margins = dict.fromkeys(("leftMargin", "rightMargin", "topMargin", "bottomMargin"), MARGIN)
    document = platypus.SimpleDocTemplate(output, pagesize=A4, title=printable(title), **margins)
    document.build(story, onFirstPage=_number_the_page, onLaterPages=_number_the_page)
    return output.getvalue()


def _parts(block: Block) -> Iterator[Block]:
    """A table that is too wide for the page goes on below, with its first column repeated. Its caption follows."""
    if not isinstance(block, Table):
        yield block
        return
    count = max(len(block.header) - 1, 1)
    size = math.ceil(count / math.ceil(count / MOST_COLUMNS))
    for start in range(1, count + 1, size):
        columns = [0, *range(start, min(start + size, len(block.header)))]
        yield dataclasses.replace(
            block,
            header=[block.header[column] for column in columns],
            rows=[[row[column] for column in columns] for row in block.rows],
            number_columns=[place for place, column in enumerate(columns) if column in block.number_columns],
            code_columns=[place for place, column in enumerate(columns) if column in block.code_columns],
        )
    if block.caption:
        yield Text(block.caption)


def _number_the_page(canvas: Any, document: Any) -> None:
    canvas.setFont(PLAIN, 7)
    canvas.drawCentredString(A4[0] / 2, MARGIN / 2, str(document.page))


def _opening_height(blocks: Sequence[Block], flowables: Sequence[Any]) -> float:
    """The height of a heading and what must share its page: all down to a figure, or to a table's third row."""
    height = 0.0
    for index, (block, flowable) in enumerate(zip(blocks, flowables, strict=True)):
        if index and isinstance(block, Heading) and block.level < 3:
            break
        if isinstance(block, Table):
            flowable = _table(block, 3)
        height += flowable.getSpaceBefore() + flowable.wrap(WIDTH, A4[1])[1] + flowable.getSpaceAfter()
        if not isinstance(block, Heading | Text):
            break
    return min(height, TALLEST_IMAGE + 130)


def _paragraph(content: str | Value, font: str, size: float, **style: Any) -> Any:
    if isinstance(content, Value):
        spread = escape(content.spread).replace(" ", "\xa0")
        markup = f'{escape(content.text)} <font name="{PLAIN}" size="{SPREAD_SIZE}" color="#505050">{spread}</font>'
    else:
        markup = escape(printable(content))
    return platypus.Paragraph(markup, ParagraphStyle("", fontName=font, fontSize=size, leading=1.35 * size, **style))


def _flowable(block: Block) -> Any:
    match block:
        case Heading(text, level):
            return _paragraph(text, BOLD, HEADING_SIZES[level], spaceBefore=12, spaceAfter=5)
        case Text(text, warning=True):
            return _paragraph(text, PLAIN, 7.5, backColor="#fff4dc", borderPadding=3, spaceBefore=8)
        case Text(text):
            return _paragraph(text, PLAIN, 7.5, textColor="#505050", spaceBefore=3)
        case Chart(figure):
            points_an_inch = min(WIDTH / PAGE_INCHES, TALLEST_IMAGE / figure.get_figheight())
            width, height = points_an_inch * figure.get_size_inches()
            return platypus.Image(io.BytesIO(image_bytes(figure, "png")), width, height, hAlign="LEFT")
        case SideBySide(charts):
            return platypus.Table([list(map(_flowable, charts))], style=_cell_style(padding=0))
    return _table(block, len(block.rows))


def _cell_style(padding: float) -> list[tuple]:
    sides = [(side, *_EVERY_CELL, padding) for side in ("LEFTPADDING", "RIGHTPADDING")]
    return [("VALIGN", *_EVERY_CELL, "TOP"), *sides]


def _table(table: Table, row_count: int) -> Any:
    """A table's first rows, at the widths that all of its rows need."""

    def paragraph(column: int, cell: str | Value, font: str) -> Any:
        return _paragraph(cell, font, CELL_SIZE, alignment=TA_RIGHT if column in table.number_columns else TA_LEFT)

    cells = [[paragraph(column, name, BOLD) for column, name in enumerate(table.header)]]
    for row in table.rows[:row_count]:
        cells.append([paragraph(column, cell, _font(table, column, cell)) for column, cell in enumerate(row)])
    style = [
        *_cell_style(CELL_PADDING),
        ("VALIGN", *_HEADER, "BOTTOM"),
        ("LINEBELOW", *_EVERY_CELL, 0.4, "#dddddd"),
        ("LINEBELOW", *_HEADER, 0.9, "#1c1c1c"),
    ]
    if table.summary_rows and row_count == len(table.rows):
        style.append(("LINEABOVE", (0, -table.summary_rows), (-1, -table.summary_rows), 0.7, "#1c1c1c"))
    return platypus.LongTable(cells, _column_widths(table), style=style, repeatRows=1, spaceBefore=4)


def _font(table: Table, column: int, cell: str | Value) -> str:
    if isinstance(cell, str):
        return MONO if column in table.code_columns else PLAIN
    if cell.bold:
        return BOLD
    return ITALIC if cell.italic else PLAIN


def _column_widths(table: Table) -> list[float]:
    """Narrow columns get what they need to stay on one line, and the wide ones share the rest."""
    widths = []
    for column, name in enumerate(table.header):
        needs = [stringWidth(word, BOLD, CELL_SIZE) for word in name.split()]
        for row in table.rows:
            cell = row[column]
            value = cell if isinstance(cell, Value) else Value(cell)
            text_width = stringWidth(value.text, _font(table, column, cell), CELL_SIZE)
            needs.append(text_width + stringWidth(f" {value.spread}", PLAIN, SPREAD_SIZE))
        widths.append(max(needs, default=0) + 2 * CELL_PADDING + 2)
    room = WIDTH
    for rank, column in enumerate(sorted(range(len(widths)), key=widths.__getitem__)):
        widths[column] = min(widths[column], room / (len(widths) - rank))
        room -= widths[column]
    return [width + room / len(widths) for width in widths]
