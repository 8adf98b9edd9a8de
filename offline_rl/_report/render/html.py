"""The report as one HTML file, with no script and nothing to load."""

import base64
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import jinja2
from matplotlib.figure import Figure

from offline_rl._core.console import printable
from offline_rl._report.blocks import Block, Table
from offline_rl._report.figures import PAGE_INCHES, image_bytes


def as_html(blocks: Sequence[Block], title: str, downloads: Mapping[str, str]) -> str:
    """`downloads` maps file names to their text. They are offered under the first table."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["svg_uri"] = _svg_uri
    environment.filters["kind"] = lambda block: type(block).__name__
    page = environment.get_template("page.html.jinja").render(
        blocks=blocks,
        title=title,
        first_table=next(block for block in blocks if isinstance(block, Table)),
        downloads={name: _data_uri("text/plain", text.encode()) for name, text in downloads.items()},
        page_inches=PAGE_INCHES,
    )
    return printable(page.lstrip())


def _svg_uri(figure: Figure) -> str:
    # A tenth of a point is finer than a screen shows, and dropping the further digits halves the page.
    svg = re.sub(rb"(?m)([ML] -?\d+\.\d)\d*( -?\d+\.\d)\d* $", rb"\1\2", image_bytes(figure, "svg"))
    return _data_uri("image/svg+xml", svg)


def _data_uri(media_type: str, content: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"
