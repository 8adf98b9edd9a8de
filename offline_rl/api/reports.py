"""Reports and tidy tables of results."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from os import PathLike

    import pyarrow


__all__ = ["results"]


def results(*paths: str | PathLike[str], curves: bool = False) -> pyarrow.Table:
    """The runs at or below `paths` as a tidy table: one row a run, with its method, seed, scores and settings.

    With `curves`, there is one row for each run and logged step, with a column for each metric.
    `.to_pandas()` and `polars.from_arrow` take the result. `offline-rl report --data FILE` writes the same table.
    """
    from offline_rl._report.tidy import read_results

    return read_results([Path(path) for path in paths], curves)
