"""Tables for LaTeX's booktabs package, in ASCII, so that pdflatex takes them whatever the preamble."""

import re
import textwrap
from collections.abc import Sequence

from pylatexenc import latexencode

from offline_rl._core.console import printable
from offline_rl._report.blocks import Table, Value
from offline_rl._report.names import DisplayName

HEADER_WIDTH = 12
MOST_ROWS = 40
CODE_POINT = re.compile(r"\(U\+([0-9A-F]{4,6})\)")
"""What stands for a character that pdflatex lacks."""

# Many of pylatexenc's macros need a package or another font encoding. These characters compile without.
_LATIN = {chr(code) for code in range(0x17F)} - set("«»ÐÞðþĄąĐđĘęĮįŉŊŋŲų")
_GREEK = {chr(code) for code in range(0x391, 0x3CA)}
_SYMBOLS = set("\u2013—\u2018\u2019“”…€\u2212≤≥≈≠←∞₀₁₂")
_MACROS = {
    code: macro
    for code, macro in latexencode.get_builtin_uni2latex_dict().items()
    if chr(code) in _LATIN or chr(code) in _GREEK or chr(code) in _SYMBOLS
}
# For these, pylatexenc gives another glyph, or one that the default fonts have only as a bitmap.
_MATHS = {"|": "|", "$": r"\$", "†": r"\dagger", "\xd7": r"\times", "→": r"\to", "·": r"\cdot", "°": r"^\circ"}
_MATHS |= {"²": "^2", "³": "^3", "µ": r"\mu", "\\": r"\backslash", "{": r"\{", "}": r"\}"}
_MACROS |= {ord(character): rf"\ensuremath{{{macro}}}" for character, macro in _MATHS.items()}
_MACROS |= {ord('"'): r"\texttt{\char34}", ord("`"): r"\`{}"}
_ENCODER = latexencode.UnicodeToLatexEncoder(
    conversion_rules=[latexencode.UnicodeToLatexConversionRule(latexencode.RULE_DICT, _MACROS)],
    unknown_char_policy=lambda character: f"(U+{ord(character):04X})",
    unknown_char_warning=False,
)


def as_latex(tables: Sequence[Table], title: str | None, comments: Sequence[str], label: str | None = None) -> str:
    """A `table` environment for each. The title opens the first caption, and the label is the first table's."""
    lines = [r"% Needs \usepackage{booktabs}. With \usepackage{graphicx} too, a wide table shrinks to the line."]
    lines += [f"% {_one_line(comment).encode('ascii', 'backslashreplace').decode()}" for comment in comments]
    for table in tables:
        caption = f"{title.rstrip('.')}. {table.caption}" if title and table is tables[0] else table.caption
        # A float cannot break across pages, so a long table becomes several.
        starts = range(0, len(table.rows) - table.summary_rows, MOST_ROWS)
        for start in starts:
            stop = len(table.rows) if start == starts[-1] else start + MOST_ROWS
            lines += _environment(table, range(start, stop), caption if start == 0 else "Continued.", label)
            label = None
    return "\n".join(lines) + "\n"


def _one_line(text: str) -> str:
    return printable(" ".join(text.split()))


def _escaped(text: str) -> str:
    if isinstance(text, DisplayName):
        parts = enumerate(map(printable, text.parts))
        return "".join(part if index % 2 else _with_its_spaces(part) for index, part in parts)
    # Braces keep `--` from becoming a dash, and `[` or `*` from being read as an argument of the `\\` before it.
    return re.sub(r"^(?=[\[*])|(?<=-)(?=-)", "{}", _ENCODER.unicode_to_latex(_one_line(text)))


def _with_its_spaces(text: str) -> str:
    return " ".join(map(_escaped, text.split(" ")))


def _environment(table: Table, rows: range, caption: str, label: str | None) -> list[str]:
    sides = ["r" if column in table.number_columns else "l" for column in range(len(table.header))]
    body = []
    for index in rows:
        if index == len(table.rows) - table.summary_rows:
            body.append(r"\midrule")
        body.append(" & ".join(map(_cell, table.rows[index])) + r" \\")
    return [
        r"\begin{table}",
        r"\centering\small",
        rf"\caption{{{_escaped(caption)}}}",
        *([rf"\label{{{label}}}"] if label else []),
        r"\smallskip",
        r"\providecommand{\resizebox}[3]{#3}",
        r"\sbox0{%",
        rf"\begin{{tabular}}{{{''.join(sides)}}}",
        r"\toprule",
        " & ".join(map(_heading, table.header, sides)) + r" \\",
        r"\midrule",
        *body,
        r"\bottomrule",
        r"\end{tabular}}",
        r"\ifdim\wd0>\linewidth \resizebox{\linewidth}{!}{\usebox0}\else\usebox0\fi",
        r"\end{table}",
    ]


def _heading(text: str, side: str) -> str:
    if isinstance(text, DisplayName) and len(text.parts) > 1:
        return _escaped(text)  # A line cannot break inside maths.
    lines = textwrap.wrap(text, HEADER_WIDTH, break_long_words=False, break_on_hyphens=False)
    stacked = r" \\ ".join(map(_escaped, lines))
    return stacked if len(lines) < 2 else rf"\begin{{tabular}}[b]{{@{{}}{side}@{{}}}}{stacked}\end{{tabular}}"


def _cell(cell: str | Value) -> str:
    if isinstance(cell, str):
        return _escaped(cell)
    text = _number(cell.text)
    if cell.bold:
        text = rf"\textbf{{{text}}}"
    if cell.italic:
        text = rf"\textit{{{text}}}"
    return rf"{text} {{\scriptsize {_number(cell.spread)}}}" if cell.spread else text


def _number(text: str) -> str:
    return re.sub(r"(?<!e)-", "$-$", _escaped(text))
