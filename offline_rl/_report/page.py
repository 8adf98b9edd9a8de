"""The report as one HTML file, with no script and nothing to load."""

import base64
import re
from collections.abc import Mapping, Sequence
from html import escape

from matplotlib.figure import Figure

from offline_rl._core.console import printable
from offline_rl._report.blocks import Block, Chart, Heading, SideBySide, Table, Text, Value
from offline_rl._report.charts import WIDTH, saved

MOST_OPEN_ROWS = 30
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c1c1c; background: #fff; max-width: 1040px; margin: 2rem auto;
       padding: 0 1rem; }
h1 { font-size: 1.7rem; margin-bottom: .2rem; } h2 { font-size: 1.25rem; margin: 1.7rem 0 .5rem; }
h3 { font-size: 1rem; margin: 1.2rem 0 .3rem; } h1, h3, p, .code { overflow-wrap: anywhere; }
p { color: #505050; font-size: .88rem; margin: .4rem 0; }
.warning { color: #5c3b00; background: #fff4dc; border-left: 4px solid #e69f00; padding: .4rem .7rem; }
.scroll { overflow-x: auto; } table { border-collapse: collapse; width: 100%; font-size: .88rem; }
th, td { text-align: left; vertical-align: top; padding: .3rem .6rem; border-bottom: 1px solid #e4e4e4; }
th { border-bottom: 2px solid #1c1c1c; vertical-align: bottom; }
.number { text-align: right; font-variant-numeric: tabular-nums; } td.number { white-space: nowrap; }
td.code { font: .78rem/1.5 ui-monospace, monospace; min-width: 20rem; user-select: all; }
small { color: #606060; font-size: .82em; } .summary td { border-top: 2px solid #1c1c1c; }
.scores td:first-child { white-space: nowrap; } .scores th, .scores td { padding: .3rem .45rem; }
img { display: block; width: 100%; } a, summary { color: #0060a0; } summary { cursor: pointer; margin: .5rem 0; }
.pair { display: grid; grid-template-columns: 1fr 1fr; align-items: start; } .scroll + .scroll { margin-top: 1rem; }
@media (max-width: 640px) {
  body { margin-top: 1rem; } .pair { grid-template-columns: 1fr; gap: 1rem; }
  td:first-child { min-width: 7.5rem; } .chart img { max-width: none !important; }
  .wide img { min-width: 44rem; } .scores small { display: block; }
  .scores td:first-child { white-space: normal; overflow-wrap: anywhere; }
  .scores tr > :first-child { position: sticky; left: 0; background: #fff; box-shadow: 1px 0 #e4e4e4; }
}
@media print { .downloads { display: none; } h2, h3 { break-after: avoid; } tr, img { break-inside: avoid; } }
"""


def as_html(blocks: Sequence[Block], title: str, downloads: Mapping[str, str]) -> str:
    """`downloads` maps file names to their text; they are offered under the first table."""
    first_table = next(index for index, block in enumerate(blocks) if isinstance(block, Table))
    parts = [_html(block, may_fold=index > first_table) for index, block in enumerate(blocks)]
    links = [
        f'<a download="{name}" href="{_uri("text/plain", text.encode())}">{name}</a>'
        for name, text in downloads.items()
    ]
    parts.insert(first_table + 1, f'<p class="downloads">Download {", ".join(links)}</p>')
    return "\n".join([
        '<!doctype html>\n<html lang="en">\n<head>\n<meta charset="utf-8">',
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n<link rel="icon" href="data:,">',
        f"<title>{_text(title)}</title>\n<style>{_STYLE}</style>\n</head>\n<body>",
        *parts,
        "</body>\n</html>\n",
    ])  # fmt: skip


def _html(block: Block, may_fold: bool) -> str:
    match block:
        case Heading(text, level):
            return f"<h{level}>{_text(text)}</h{level}>"
        case Text(text, warning):
            return f'<p class="{"warning" if warning else "note"}">{_text(text)}</p>'
        case SideBySide(charts):
            return f'<div class="pair">{"".join(map(_image, charts))}</div>'
        case Chart(figure, _, narrow):
            share = figure.get_figwidth() / WIDTH
            kind = "scroll chart wide" if share == 1 and not narrow else "chart"
            return f'<div class="{kind}">{_image(block, share)}</div>'
    table = _table(block)
    if may_fold and len(block.rows) > MOST_OPEN_ROWS:
        table = f"<details><summary>Table of {len(block.rows):,} rows</summary>{table}</details>"
    return table + (f'\n<p class="note">{_text(block.caption)}</p>' if block.caption else "")


def _image(chart: Chart, share: float = 1) -> str:
    def source(figure: Figure) -> str:
        # A tenth of a point is finer than a screen shows, and halves the page.
        svg = re.sub(rb"(?m)([ML] -?\d+\.\d)\d*( -?\d+\.\d)\d* $", rb"\1\2", saved(figure, "svg"))
        return _uri("image/svg+xml", svg)

    image = f'<img alt="{_text(chart.description)}" style="max-width: {share:.0%}" src="{source(chart.figure)}">'
    if not chart.narrow:
        return image
    return f'<picture><source media="(max-width: 640px)" srcset="{source(chart.narrow)}">{image}</picture>'


def _table(table: Table) -> str:
    first_summary = len(table.rows) - table.summary_rows
    rows = "\n".join(_row(table, row, "td", index == first_summary) for index, row in enumerate(table.rows))
    kind = ' class="scores"' if any(isinstance(cell, Value) for row in table.rows for cell in row) else ""
    kind += ' style="width: auto; min-width: 50%"' if len(table.header) < 4 and not table.code else ""
    return f'<div class="scroll"><table{kind}><thead>{_row(table, table.header, "th")}</thead>\n{rows}</table></div>'


def _row(table: Table, cells: Sequence[str | Value], tag: str, below_a_rule: bool = False) -> str:
    def kind(column: int) -> str:
        return ' class="number"' if column in table.numbers else ' class="code"' if column in table.code else ""

    start = '<tr class="summary">' if below_a_rule else "<tr>"
    return f"{start}{''.join(f'<{tag}{kind(column)}>{_cell(cell)}</{tag}>' for column, cell in enumerate(cells))}</tr>"


def _cell(cell: str | Value) -> str:
    if isinstance(cell, str):
        return _text(cell)
    text = _text(cell.text)
    text = f"<b>{text}</b>" if cell.bold else f"<i>{text}</i>" if cell.italic else text
    return f"{text} <small>{_text(cell.spread)}</small>" if cell.spread else text


def _text(text: str) -> str:
    return escape(printable(text))


def _uri(media_type: str, content: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"
