"""The report as one HTML file, with no script and nothing to load."""

import base64
import io
from collections.abc import Mapping, Sequence
from html import escape

from offline_rl._config.messages import printable
from offline_rl._report.blocks import Block, Chart, Heading, Table, Text

_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c1c1c; background: #fff; max-width: 1040px; margin: 2rem auto;
       padding: 0 1rem; }
h1 { font-size: 1.7rem; margin-bottom: .2rem; } h2 { font-size: 1.25rem; margin: 2.2rem 0 .6rem; }
h3 { font-size: 1rem; margin: 1.2rem 0 .3rem; } h1, h3, p, .code { overflow-wrap: anywhere; }
p { color: #505050; font-size: .88rem; margin: .4rem 0; }
.warning { color: #5c3b00; background: #fff4dc; border-left: 4px solid #e69f00; padding: .4rem .7rem; }
.scroll { overflow-x: auto; } table { border-collapse: collapse; width: 100%; font-size: .88rem; }
th, td { text-align: left; vertical-align: top; padding: .3rem .6rem; border-bottom: 1px solid #e4e4e4; }
th { border-bottom: 2px solid #1c1c1c; vertical-align: bottom; }
.number { text-align: right; font-variant-numeric: tabular-nums; } td.number { white-space: nowrap; }
td.code { font: .78rem/1.5 ui-monospace, monospace; min-width: 20rem; user-select: all; }
img { width: 100%; } a { color: #0060a0; }
@media print { .downloads { display: none; } h2, h3 { break-after: avoid; } tr, img { break-inside: avoid; } }
"""


def as_html(blocks: Sequence[Block], title: str, downloads: Mapping[str, str]) -> str:
    """`downloads` maps file names to their text; they are offered under the first table."""
    parts = list(map(_html, blocks))
    links = [
        f'<a download="{name}" href="{_uri("text/plain", text.encode())}">{name}</a>'
        for name, text in downloads.items()
    ]
    first_table = next(index for index, block in enumerate(blocks) if isinstance(block, Table))
    parts.insert(first_table + 1, f'<p class="downloads">This table as {", ".join(links)}</p>')
    return "\n".join([
        '<!doctype html>\n<html lang="en">\n<head>\n<meta charset="utf-8">',
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n<link rel="icon" href="data:,">',
        f"<title>{_text(title)}</title>\n<style>{_STYLE}</style>\n</head>\n<body>",
        *parts,
        "</body>\n</html>\n",
    ])  # fmt: skip


def _html(block: Block) -> str:
    match block:
        case Heading(text, level):
            return f"<h{level}>{_text(text)}</h{level}>"
        case Text(text, warning):
            return f'<p class="{"warning" if warning else "note"}">{_text(text)}</p>'
        case Chart(figure, description):
            svg = io.BytesIO()
            figure.savefig(svg, format="svg", metadata={"Date": None})
            return f'<img alt="{_text(description)}" src="{_uri("image/svg+xml", svg.getvalue())}">'
    rows = "\n".join(_row(block, row, "td") for row in block.rows)
    return f'<div class="scroll"><table><thead>{_row(block, block.header, "th")}</thead>\n{rows}</table></div>'


def _row(table: Table, cells: Sequence[str], tag: str) -> str:
    def kind(column: int) -> str:
        return ' class="number"' if column in table.numbers else ' class="code"' if column in table.code else ""

    return f"<tr>{''.join(f'<{tag}{kind(column)}>{_text(cell)}</{tag}>' for column, cell in enumerate(cells))}</tr>"


def _text(text: str) -> str:
    return escape(printable(text))


def _uri(media_type: str, content: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"
