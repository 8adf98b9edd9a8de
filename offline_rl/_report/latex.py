"""Tables for LaTeX's booktabs package, in ASCII, so that pdflatex takes them whatever the preamble."""

import re
import textwrap
import unicodedata
from collections.abc import Sequence

from offline_rl._core.console import printable, warn
from offline_rl._report.blocks import Table, Value

HEADER_WIDTH = 12
MOST_ROWS = 40
_MATH = {
    "±": r"\pm", "\xd7": r"\times", "\u2212": "-", "≤": r"\leq", "≥": r"\geq", "≈": r"\approx", "≠": r"\neq",
    "→": r"\rightarrow", "←": r"\leftarrow", "∞": r"\infty", "·": r"\cdot", "°": r"^\circ", "†": r"\dagger",
    "²": "^2", "³": "^3", "₀": "_0", "₁": "_1", "₂": "_2", "µ": r"\mu", "λ": r"\lambda", "Λ": r"\Lambda",
    "\\": r"\backslash", "<": "<", ">": ">", "|": "|", "{": r"\{", "}": r"\}", "$": r"\$",
}  # fmt: skip
_GREEK = (
    "alpha beta gamma delta epsilon zeta eta theta iota kappa mu nu xi pi rho sigma tau upsilon phi chi psi omega "
    "Gamma Delta Theta Xi Pi Sigma Phi Psi Omega"
)
_MATH |= {
    unicodedata.lookup(f"GREEK {'SMALL' if name.islower() else 'CAPITAL'} LETTER {name}"): f"\\{name}"
    for name in _GREEK.split()
}
_TEXT = {
    **{character: f"\\{character}" for character in "&%#_"},
    **{character: rf"\ensuremath{{{command}}}" for character, command in _MATH.items()},
    "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", '"': r"\texttt{\char34}", "`": r"\`{}",
    "\u2018": "{`}", "\u2019": "'", "“": "{``}", "”": "{''}", "\u2013": "{--}", "—": "{---}", "…": r"\dots{}",
    "ß": r"\ss{}", "æ": r"\ae{}", "Æ": r"\AE{}", "ø": r"\o{}", "Ø": r"\O{}", "ł": r"\l{}", "Ł": r"\L{}",
}  # fmt: skip
_ACCENTS = dict(
    zip("\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327", "`'^~=u.\"rHvc", strict=True)
)


def escaped(text: str) -> str:
    plain = unicodedata.normalize("NFC", printable(" ".join(text.split())))
    # Braces keep `--` from becoming a dash, and `[` or `*` from being read as an argument of the `\\` before it.
    return re.sub(r"^(?=[\[*])|(?<=-)(?=-)(?!-*\})", "{}", "".join(map(_character, plain)))


def _character(character: str) -> str:
    if character in _TEXT or character.isascii():
        return _TEXT.get(character, character)
    letter, *marks = list(unicodedata.normalize("NFD", character))
    if letter.isascii() and letter.isalpha() and all(mark in _ACCENTS for mark in marks):
        for mark in marks:
            letter = rf"\{_ACCENTS[mark]}{{{letter}}}"
        return letter
    return f"(U+{ord(character):04X})"


def warn_of_code_points(source: str) -> None:
    if found := re.search(r"\(U\+([0-9A-F]{4,5})\)", source):
        warn(
            f"pdflatex has no {chr(int(found[1], 16))!r}, so the LaTeX table has {found[0]} for it, and so for others."
        )


def as_latex(tables: Sequence[Table], title: str | None, comments: Sequence[str]) -> str:
    """A `table` environment for each. The title opens the first caption."""
    lines = [r"% Needs \usepackage{booktabs}. With \usepackage{graphicx} too, a wide table shrinks to the line."]
    lines += [
        f"% {' '.join(comment.split()).encode('ascii', 'backslashreplace').decode()}"
        for comment in map(printable, comments)
    ]
    for table in tables:
        caption = f"{title.rstrip('.')}. {table.caption}" if title and table is tables[0] else table.caption
        # A float cannot break across pages.
        starts = range(0, len(table.rows) - table.summary_rows, MOST_ROWS)
        for start in starts:
            stop = len(table.rows) if start == starts[-1] else start + MOST_ROWS
            lines += _environment(table, range(start, stop), caption if start == 0 else "Continued.")
    return "\n".join(lines) + "\n"


def _environment(table: Table, rows: range, caption: str) -> list[str]:
    sides = ["r" if column in table.numbers else "l" for column in range(len(table.header))]
    body = []
    for index in rows:
        if index == len(table.rows) - table.summary_rows:
            body.append(r"\midrule")
        body.append(" & ".join(map(_cell, table.rows[index])) + r" \\")
    return [
        r"\begin{table}",
        r"\centering\small",
        rf"\caption{{{escaped(caption)}}}",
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
    lines = [
        escaped(line) for line in textwrap.wrap(text, HEADER_WIDTH, break_long_words=False, break_on_hyphens=False)
    ]
    stacked = r" \\ ".join(lines)
    return stacked if len(lines) < 2 else rf"\begin{{tabular}}[b]{{@{{}}{side}@{{}}}}{stacked}\end{{tabular}}"


def _cell(cell: str | Value) -> str:
    if isinstance(cell, str):
        return escaped(cell)
    text, spread = (re.sub(r"(?<!e)-", "$-$", escaped(part)) for part in (cell.text, cell.spread))
    text = rf"\textbf{{{text}}}" if cell.bold else rf"\textit{{{text}}}" if cell.italic else text
    return rf"{text} {{\scriptsize {spread}}}" if spread else text
