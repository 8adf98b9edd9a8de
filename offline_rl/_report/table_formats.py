"""The score table as CSV, Markdown and LaTeX."""

import csv
import io
import re
from typing import Any

from offline_rl._report.scores import Scores

_LATEX = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "\n": " ",
}


def as_csv(scores: Scores) -> str:
    records, output = scores.records(), io.StringIO()
    writer = csv.writer(output, lineterminator="\n")
    writer.writerow(records[0])
    writer.writerows([_not_a_formula(value) for value in record.values()] for record in records)
    return output.getvalue()


def _not_a_formula(value: Any) -> Any:
    """A spreadsheet would run text that starts so."""
    return f"'{value}" if isinstance(value, str) and re.match(r"\s*[=+\-@]|[\t\r]", value) else value


def as_markdown(scores: Scores) -> str:
    def escaped(text: str) -> str:
        return re.sub(r"([\\`*<>|&$~]|\](?=\()|(?<!\w)_|_(?!\w))", r"\\\1", " ".join(text.splitlines()))

    table = scores.table()
    rule = ["---:" if column in table.numbers else "---" for column in range(len(table.header))]
    rows = [map(escaped, table.header), rule, *(map(escaped, row) for row in table.rows)]
    return "\n\n".join(["\n".join(f"| {' | '.join(row)} |" for row in rows), *map(escaped, scores.protocol())]) + "\n"


def as_latex(scores: Scores) -> str:
    """A `table` environment, for the booktabs package."""

    def escaped(text: str) -> str:
        return text.translate(str.maketrans(_LATEX))

    table = scores.table()
    alignment = "".join("r" if column in table.numbers else "l" for column in range(len(table.header)))
    header, *rows = (" & ".join(map(escaped, row)) + r" \\" for row in (table.header, *table.rows))
    lines = [
        r"\begin{table}",
        r"\centering\small",
        rf"\begin{{tabular}}{{{alignment}}}",
        r"\toprule",
        header,
        r"\midrule",
    ]
    caption = escaped(" ".join(scores.protocol()))
    return "\n".join([*lines, *rows, r"\bottomrule", r"\end{tabular}", rf"\caption{{{caption}}}", "\\end{table}\n"])


TABLE_FORMATS = {".csv": as_csv, ".md": as_markdown, ".tex": as_latex}
