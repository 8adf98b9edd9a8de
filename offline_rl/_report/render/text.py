"""A table as plain text, for a terminal. A star stands for bold."""

import textwrap

from offline_rl._report.blocks import Table, Value


def as_plain_text(table: Table) -> str:
    rows = [list(map(_cell, row)) for row in (table.header, *table.rows)]
    caption = table.caption.replace("Bold marks", "* marks").replace("(italic, ", "(")
    return f"{aligned(rows)}\n\n{textwrap.fill(caption, 100, break_on_hyphens=False)}"


def aligned(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _cell(cell: str | Value) -> str:
    if isinstance(cell, str):
        return cell
    text = f"{cell.text} {cell.spread}".strip()
    return f"{text} *" if cell.bold else text
