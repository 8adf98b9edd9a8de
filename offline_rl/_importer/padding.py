"""Rows of zeros at the end of a file or an episode: the unused part of a buffer, or padding."""

from collections.abc import Iterator

import numpy as np

from offline_rl._importer.columns import columns_of
from offline_rl._importer.rows import FILE_SHIFT, RowFile
from offline_rl._store.source import Notes

SURE_RUN = 3
"""Among whole numbers, fewer rows of zeros than this may be real steps."""


def drop_padding(rows: RowFile, notes: Notes) -> RowFile:
    """Leave them out, unless a row of zeros also occurs before other rows, and so can be a real step."""
    names = columns_of(rows.roles, "observation", "next_observation", "action", "reward")
    if any(rows.columns[name].is_text for name in names):
        return rows
    count = inner = last_run = 0
    for block, is_blank in _blank_rows(rows, names):
        goes_on = (np.diff(block["episode"]) == 0) & (np.diff(block["row"] >> FILE_SHIFT) == 0)
        inner += int((is_blank[:-1] & ~is_blank[1:] & goes_on).sum())
        count += int(is_blank[1:].sum())
        last_run = last_run + len(block) - 1 if is_blank.all() else int(is_blank[::-1].argmin())
    if inner and last_run >= 8 * max((count - last_run) / inner, 1):
        notes.add_fault(f"its last {last_run:,} rows are all zeros; if they are a buffer's unused rows, remove them")
    if inner or not count or count >= len(rows) - 1:
        return rows
    has_fractions = any((values % 1 > 0).any() for values in rows.values(rows.sample(), "observation"))
    if count < SURE_RUN and not has_fractions:
        return rows

    def kept_blocks() -> Iterator[np.ndarray]:
        for number, (block, is_blank) in enumerate(_blank_rows(rows, names)):
            first = min(number, 1)
            text = "is all zeros up to the end of its file or episode, as a buffer's unused rows are, and is left out"
            notes.add_each(block["row"][first:][is_blank[first:]], rows.place, text)
            yield block[first:][~is_blank[first:]]

    return rows.rewritten("unpadded", kept_blocks())


def _blank_rows(rows: RowFile, names: list[str]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Overlapping blocks, and which of their rows hold nothing."""
    was_blank = False
    for block in rows.overlapping_blocks():
        is_blank = np.ones(len(block), bool)
        columns = [block["values"][name] for name in names] + [block[role] for role in rows.times if role in rows.roles]
        for values in columns:
            is_blank &= ~values.reshape(len(block), -1).any(axis=1)
            if not is_blank.any():
                break
        else:
            # Padding may be flagged as done. The first flag is the episode's real end.
            is_end = np.any([rows.flag(block, role) for role in ("terminated", "truncated", "done", "end")], axis=0)
            is_blank[1:] &= ~is_end[1:] | is_end[:-1]
            is_blank[0] &= was_blank or not is_end[0]
        was_blank = is_blank[-1]
        yield block, is_blank
