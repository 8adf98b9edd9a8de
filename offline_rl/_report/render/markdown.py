"""Tables as Markdown."""

import re
from collections.abc import Sequence

from offline_rl._core.console import printable
from offline_rl._report.blocks import Table, Value


def as_markdown(tables: Sequence[Table], title: str | None, warnings: Sequence[str], notes: Sequence[str]) -> str:
    paragraphs = [f"# {_escaped(title)}"] if title else []
    paragraphs.append(_table(tables[0]))
    paragraphs += [f"**Warning:** {_escaped(warning)}" for warning in warnings]
    paragraphs += map(_table, tables[1:])
    paragraphs.append("\n".join(f"- {_escaped(note)}" for note in notes))
    return "\n\n".join(paragraphs) + "\n"


def _escaped(text: str) -> str:
    return re.sub(r"([\\`*<>|&$~]|\](?=\()|(?<!\w)_|_(?!\w))", r"\\\1", printable(" ".join(text.splitlines())))


def _table(table: Table) -> str:
    rule = ["---:" if column in table.number_columns else "---" for column in range(len(table.header))]
    rows = [map(_cell, table.header), rule, *(map(_cell, row) for row in table.rows)]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows) + f"\n\n{_escaped(table.caption)}"


def _cell(cell: str | Value) -> str:
    if isinstance(cell, str):
        return _escaped(cell)
    mark = "*" if cell.italic else ""
    if cell.bold:
        mark = "**"
    return f"{mark}{cell.text}{mark} {cell.spread}".strip()
