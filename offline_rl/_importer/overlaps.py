"""Counting each row once, where a log's files overlap, as an export that has grown does with last week's.

A later file may instead number its episodes or steps anew. Its rows then only seem to be known, and it starts a batch.
"""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from offline_rl._importer.cells import by_position, identity
from offline_rl._importer.columns import FLAG_ROLES
from offline_rl._importer.rows import FILE_SHIFT, RowFile
from offline_rl._store.source import BadData, Notes

SURE_OVERLAP = 16
"""Where a log's rows are often alike, as in a grid world, an overlap of fewer rows than this is taken for chance."""
_MIX = 1_000_003
_APART = "If the files are separate recordings, import them together with `file` among the columns of --episode."


@dataclasses.dataclass(frozen=True)
class _Hashes:
    """One element for each row."""

    label: np.ndarray
    key: np.ndarray
    """Of the label and the time."""
    values: np.ndarray

    def __getitem__(self, rows: slice | np.ndarray) -> "_Hashes":
        return _Hashes(self.label[rows], self.key[rows], self.values[rows])

    @property
    def whole(self) -> np.ndarray:
        return self.key * _MIX + self.values


def drop_overlaps(rows: RowFile, settled_files: int, trusts_time: bool, notes: Notes) -> RowFile:
    """Leave out the rows that an earlier file holds, and number the batches. The first files are settled already."""
    if len(rows.files) == 1:
        return rows
    hashes = _hash_rows(rows, list(rows.formats))
    files = np.concatenate([(block["row"] >> FILE_SHIFT).astype(np.int32) for block in rows.blocks()])
    batches = np.concatenate([block["batch"].copy() for block in rows.blocks()])
    share_rows, share_keys, share_labels = (_sharing(part, files) for part in (hashes.whole, hashes.key, hashes.label))
    # A step counter that starts again at each flag does not tell rows apart.
    counts_within_episodes = "episode" not in rows.roles and rows.roles.keys() & set(FLAG_ROLES)
    is_keyed = (
        trusts_time and "time" in rows.roles and (rows.times["time"].kind == "date" or not counts_within_episodes)
    )
    keep = np.ones(len(files), bool)
    edges = [0, *(np.flatnonzero(np.diff(files)) + 1).tolist(), len(files)]
    for start, stop in itertools.pairwise(edges):
        number = files[start]
        new = hashes[start:stop]
        is_keyed = is_keyed and _count_distinct(new.key) == _count_distinct(new.whole)
        if not start or number < settled_files:
            continue
        batch = batches[:start].max()
        if number in share_rows:
            known_in = batches[:start][keep[:start] & _among(hashes[:start].whole, new.whole)]
            likeliest = np.bincount(known_in, minlength=1).argmax()
            old = hashes[:start][keep[:start] & (batches[:start] == likeliest)]
            repeated = _repeated_rows(rows, start, old, new, is_keyed, numbering_restarts=batch > 0)
            if repeated.any():
                keep[start:stop] = ~repeated
                batches[start:stop] = likeliest
                notes.add(f"{rows.files[number]} ({repeated.sum():,})", "rows that an earlier file holds count once")
                continue
        if is_keyed:
            starts_anew = number in share_keys
            if starts_anew:
                _require_other_values(
                    rows, hashes.key, np.flatnonzero(keep[:start] & (batches[:start] == batch)), start, stop
                )
        else:
            starts_anew = number in share_labels and not _runs_on(
                rows, hashes.label[:start][batches[:start] == batch], new
            )
        batches[start:stop] = batch + starts_anew
        if starts_anew and (is_keyed or ("episode" in rows.roles and "time" not in rows.roles)):
            notes.add(rows.files[number], "numbers its episodes or steps anew, and is read as further episodes")

    def kept_blocks() -> Iterator[np.ndarray]:
        start = 0
        for block in rows.blocks():
            block["batch"] = batches[start : start + len(block)]
            yield block[keep[start : start + len(block)]]
            start += len(block)

    if keep.all() and not batches.any():
        return rows
    return rows.rewritten("merged", kept_blocks())


def holds_all(new: RowFile, old: RowFile) -> bool:
    """Whether every row of `old` is in `new`, at least as often."""
    if not old.formats.keys() <= new.formats.keys():
        return False
    names = list(old.formats)
    needed, counts = np.unique(_hash_rows(old, names).values, return_counts=True)
    held = np.sort(_hash_rows(new, names).values)
    return bool((held.searchsorted(needed, side="right") - held.searchsorted(needed) >= counts).all())


def hash_each_row(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """A hash that holds within this process. Numbers count as float32, since exports differ in their last digits."""
    parts = []
    for array in arrays:
        if array.dtype.kind == "f":
            with np.errstate(over="ignore"):
                array = np.where(np.isnan(array), np.nan, array + 0.0).astype(np.float32)  # One NaN, and one zero.
        parts.append(np.ascontiguousarray(array).reshape(len(array), -1).view(np.uint8))
    content = np.hstack(parts)
    return np.fromiter(map(hash, content.view(f"V{content.shape[1]}").ravel().tolist()), np.int64)


def _hash_rows(rows: RowFile, names: Sequence[str]) -> _Hashes:
    hashes = _Hashes(*np.zeros((3, len(rows)), np.int64))
    categories = {
        name: np.array([*(hash(identity(code)) for code in rows.columns[name].codes), 0])
        for name in names
        if rows.columns[name].is_text
    }
    start = 0
    for block in rows.blocks():
        part = hashes[start : start + len(block)]
        start += len(block)
        values = {name: block["values"][name] for name in names}
        values |= {name: by_position(codes, values[name]) for name, codes in categories.items()}
        part.values[:] = hash_each_row(list(values.values()))
        part.label[:] = block["episode"]
        part.key[:] = block["episode"] * _MIX
        if "time" in rows.roles:
            part.key[:] += np.nan_to_num(block["time"][:, rows.times["time"].readings[0]], nan=np.inf).view(np.int64)
    return hashes


def _sharing(hashes: np.ndarray, files: np.ndarray) -> set[int]:
    """The files that have a hash which an earlier file has."""
    order = hashes.argsort(kind="stable")
    in_order = hashes[order]
    files = files[order]
    return set(np.unique(files[1:][(in_order[1:] == in_order[:-1]) & (files[1:] > files[:-1])]).tolist())


def _count_distinct(hashes: np.ndarray) -> int:
    return int(np.count_nonzero(np.diff(np.sort(hashes)))) + 1


def _among(hashes: np.ndarray, others: np.ndarray) -> np.ndarray:
    """As `np.isin`, which would sort both."""
    ordered = np.sort(others)
    return ordered[ordered.searchsorted(hashes) % len(ordered)] == hashes


def _repeated_rows(
    rows: RowFile, start: int, old: _Hashes, new: _Hashes, is_keyed: bool, numbering_restarts: bool
) -> np.ndarray:
    """Which rows of a new file repeat old ones. None do if they only match by chance."""
    known = _among(new.whole, old.whole)
    old_values, counts = np.unique(old.values, return_counts=True)
    is_varied = len(old_values) > 0.9 * len(old.values)
    # In a log whose rows vary, values that occurred only once do not come again by chance.
    telling = known & is_varied & np.isin(new.values, old_values[counts == 1])
    if is_keyed:
        repeated = known
        conflicts = _among(new.key, old.key) & ~known
        is_long_enough = repeated.sum() >= SURE_OVERLAP or not numbering_restarts
        is_overlap = is_long_enough and repeated.sum() > 10 * conflicts.sum()
    else:
        repeated = _aligned_rows(old, new)
        stray = telling & ~repeated
        leads_into_old = stray[-1] and new.whole[-1] == old.whole[(old.label == new.label[-1]).argmax()]
        is_overlap = repeated.sum() >= SURE_OVERLAP or telling[repeated].any() or leads_into_old
        # A lone known row may be a fixed first state.
        conflicts = stray if is_overlap else np.append(stray[:-1] & stray[1:], False)
    if not conflicts.any():
        return repeated & (is_overlap or telling[repeated].any())
    if not is_overlap and not (telling[:-1] & telling[1:]).any():
        return np.zeros_like(known)
    place = rows.place(rows.records([start + conflicts.argmax()])["row"][0])
    if is_keyed:
        fault = f"the files overlap, but {place} has other values than the earlier file has at that time"
        raise BadData(fault, f"If it corrects that file, import the corrected log with --force. {_APART}")
    fault = f"{place} repeats an earlier file, but the two do not join up end to start"
    raise BadData(fault, f"Give the files oldest first, or import one export that holds it all. {_APART}")


def _require_other_values(rows: RowFile, keys: np.ndarray, old: np.ndarray, start: int, stop: int) -> None:
    """Refuse new rows that have the labels and times of old ones, and their values but for rounding."""
    _, old_rows, new_rows = np.intersect1d(keys[old], keys[start:stop], return_indices=True)
    if len(new_rows) < 8:
        return
    before = rows.records(old[old_rows[:64]])
    after = rows.records(start + new_rows[:64])
    for name in rows.roles["observation"] + rows.roles["action"]:
        values = np.nan_to_num(before["values"][name].astype(np.float64))
        if (abs(np.nan_to_num(after["values"][name]) - values) > 0.01 * values.std(axis=0)).any():
            return
    fault = f"{rows.place(after['row'].min())} and other rows are nearly those of an earlier file, but not the same"
    raise BadData(fault, f"If it is the same log, rounded or corrected, import only one of them. {_APART}")


def _aligned_rows(old: _Hashes, new: _Hashes) -> np.ndarray:
    """With no time to go by: under each label, the first new rows that the old ones contain, or end with."""
    old_rows = _rows_by_label(old.label, new.label)
    old_hashes = old.whole
    new_hashes = new.whole
    repeated = np.zeros(len(new_hashes), bool)
    aligned_labels = 0
    for label, new_rows in _rows_by_label(new.label, old.label).items():
        count = _overlap_length(old_hashes[old_rows[label]], new_hashes[new_rows])
        repeated[new_rows[:count]] = True
        aligned_labels += count > 0
    return repeated & (2 * aligned_labels >= len(old_rows))


def _rows_by_label(labels: np.ndarray, wanted: np.ndarray) -> dict[int, np.ndarray]:
    rows = np.flatnonzero(_among(labels, wanted))
    rows = rows[labels[rows].argsort(kind="stable")]
    distinct, starts = np.unique(labels[rows], return_index=True)
    return dict(zip(distinct.tolist(), np.split(rows, starts[1:]), strict=False))


def _overlap_length(old: np.ndarray, new: np.ndarray) -> int:
    starts = np.flatnonzero(old == new[0])
    offset = 1
    while len(starts) > 1 and offset < min(len(new), 256):
        starts = starts[(starts + offset >= len(old)) | (old.take(starts + offset, mode="clip") == new[offset])]
        offset += 1
    for start in starts.tolist():
        count = min(len(new), len(old) - start)
        if old[start + count - 1] == new[count - 1] and np.array_equal(old[start : start + count], new[:count]):
            return count
    return 0


def _runs_on(rows: RowFile, old_labels: np.ndarray, new: _Hashes) -> bool:
    """With no time to go by: whether the labels that a file shares with its batch name the same episodes."""
    shared = np.intersect1d(old_labels, new.label)
    if new.label[0] == old_labels[0]:
        return False
    if len(shared) == 1 and shared[0] == old_labels[-1] == new.label[0]:
        return True
    if len(shared) and not rows.roles.keys() & {"time", "next_observation", *FLAG_ROLES}:
        raise BadData(
            "two of its files have an episode label in common, and no column says whether, or in what order, they join",
            f"Name a column with --time, or put each episode's rows together. {_APART}",
        )
    return not len(shared)
