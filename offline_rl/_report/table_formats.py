"""The score tables as CSV, Markdown and LaTeX."""

import csv
import io
import re
from typing import Any

from offline_rl._core.console import printable
from offline_rl._report import latex
from offline_rl._report.blocks import Table, Value
from offline_rl._report.findings import Findings


def as_csv(findings: Findings) -> str:
    records, output = findings.scores.records(), io.StringIO()
    writer = csv.writer(output, lineterminator="\n")
    writer.writerow(records[0])
    writer.writerows([not_a_formula(value) for value in record.values()] for record in records)
    return output.getvalue()


def not_a_formula(value: Any) -> Any:
    """A spreadsheet would run text that starts so."""
    return f"'{value}" if isinstance(value, str) and re.match(r"\s*[=+\-@]|[\t\r]", value) else value


def as_markdown(findings: Findings) -> str:
    title = [f"# {_escaped(findings.options.title)}"] if findings.options.title else []
    tables = findings.tables + ([] if findings.options.long else [findings.scores.table()])
    first, *others = map(_markdown_table, tables)
    warnings = [f"**Warning:** {_escaped(text)}" for text in findings.warnings]
    protocol = "\n".join(f"- {_escaped(line)}" for line in findings.scores.protocol())
    return "\n\n".join([*title, first, *warnings, *others, protocol]) + "\n"


def _escaped(text: str) -> str:
    return re.sub(r"([\\`*<>|&$~]|\](?=\()|(?<!\w)_|_(?!\w))", r"\\\1", printable(" ".join(text.splitlines())))


def _markdown_table(table: Table) -> str:
    def cell(value: str | Value) -> str:
        if isinstance(value, str):
            return _escaped(value)
        mark = "**" if value.bold else "*" if value.italic else ""
        return f"{mark}{value.text}{mark} {value.spread}".strip()

    rule = ["---:" if column in table.numbers else "---" for column in range(len(table.header))]
    rows = [map(cell, table.header), rule, *(map(cell, row) for row in table.rows)]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows) + f"\n\n{_escaped(table.caption)}"


def as_latex(findings: Findings) -> str:
    comments = [*(f"Warning: {text}" for text in findings.warnings), *findings.scores.protocol()]
    return latex.as_latex(findings.tables, findings.options.title, comments)


TABLE_FORMATS = {".csv": as_csv, ".md": as_markdown, ".tex": as_latex}
