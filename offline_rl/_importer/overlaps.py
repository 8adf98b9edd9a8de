"""Counting each row once, where a log's files overlap, as an export that has grown does with last week's.

A later file may instead number its episodes or steps anew. Its rows then only seem to be known, and it starts a batch.
"""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from offline_rl._importer.cells import by_position, identity
from offline_rl._importer.columns import FLAG_ROLES, columns_of
from offline_rl._importer.rows import FILE_SHIFT, RowFile, as_matrix
from offline_rl._store.source import BadData, Notes

SURE_OVERLAP = 16
"""Where a log's rows are often alike, as in a grid world, an overlap of fewer rows than this is taken for chance."""
PARTITION_ROWS = 2**18
_MIX = 1_000_003
_APART = "If the files are separate recordings, import them together with `file` among the columns of --episode."
# `key` is of the label and the time, and `seen` of those and the observation. An open row lacks its action or reward.
_HASHES = np.dtype([*((field, "i8") for field in ("position", "label", "key", "seen", "values")), ("is_open", "?")])


@dataclasses.dataclass
class _File:
    rows: range
    batch: int
    labels: list[np.ndarray]
    """The label of each run of rows."""
    has_open_rows: bool = False


def drop_overlaps(rows: RowFile, settled_files: int, trusts_time: bool, notes: Notes) -> RowFile:
    """Leave out the rows that an earlier file holds, and number the batches. The first files are settled already.

    Only files that have something in common are held in memory.
    """
    if len(rows.files) == 1:
        return rows
    files = _list_files(rows)
    # A row that a later export fills in has only its observation in common with that export's.
    has_open_rows = any(file.has_open_rows for file in files.values())
    share_rows = _earliest_sharing(rows, functools.partial(_seen_hashes if has_open_rows else _whole_hashes, rows))
    share_keys = _earliest_sharing(rows, functools.partial(_key_hashes, rows)) if "time" in rows.roles else {}
    # A step counter that starts again at each flag does not tell rows apart.
    counts_within_episodes = "episode" not in rows.roles and rows.roles.keys() & set(FLAG_ROLES)
    has_keys = (
        trusts_time and "time" in rows.roles and (rows.times["time"].kind == "date" or not counts_within_episodes)
    )
    dropped = np.zeros(0, np.int64)

    @functools.cache
    def file_hashes(number: int) -> np.ndarray:
        return _hash_rows(rows, list(rows.formats), files[number].rows)

    def kept_hashes(numbers: Iterable[int]) -> np.ndarray:
        hashes = np.concatenate([file_hashes(number).view(np.uint8) for number in numbers]).view(_HASHES)
        return hashes[~_among(hashes["position"], dropped)] if len(dropped) else hashes

    for number, file in files.items():
        earlier = [other for other in files if other < number]
        if not earlier or number < settled_files:
            continue
        batch = max(files[other].batch for other in earlier)
        in_batch = [other for other in earlier if files[other].batch == batch]
        if number in share_rows or (has_keys and number in share_keys):
            has_keys = has_keys and _has_unique_keys(file_hashes(number))
        if number in share_rows:
            new = file_hashes(number)
            candidates = [other for other in earlier if other >= share_rows[number]]
            votes: collections.Counter[int] = collections.Counter()
            seen = np.sort(new["seen"])
            for other in candidates if batch else ():
                votes[files[other].batch] += int(_among(seen, file_hashes(other)["seen"]).sum())
            likeliest = min(votes, key=lambda batch: (-votes[batch], batch), default=0)
            old = kept_hashes(other for other in candidates if files[other].batch == likeliest)
            has_keys = has_keys and _has_unique_keys(old)
            repeats = _repeats(rows, old, new, bool(has_keys), numbering_restarts=batch > 0)
            if len(repeats):
                dropped = np.concatenate([dropped, repeats])
                file.batch = likeliest
                notes.add(f"{rows.files[number]} ({len(repeats):,})", "rows that an earlier file holds count once")
                continue
        if has_keys:
            starts_anew = number in share_keys
            if starts_anew:
                _require_other_values(rows, kept_hashes(in_batch), file_hashes(number))
        else:
            old_labels = np.concatenate([labels for other in in_batch for labels in files[other].labels])
            starts_anew = not _runs_on(rows, old_labels, np.concatenate(file.labels))
        file.batch = batch + starts_anew
        if starts_anew and (has_keys or ("episode" in rows.roles and "time" not in rows.roles)):
            notes.add(rows.files[number], "numbers its episodes or steps anew, and is read as further episodes")

    if not len(dropped) and not any(file.batch for file in files.values()):
        return rows
    return rows.rewritten("merged", _kept_blocks(rows, files, np.sort(dropped)))


def _list_files(rows: RowFile) -> dict[int, _File]:
    """Those that have rows, by number."""
    files: dict[int, _File] = {}
    start = 0
    for block in rows.blocks():
        for part in np.split(block, np.flatnonzero(np.diff(block["row"] >> FILE_SHIFT)) + 1):
            file = files.setdefault(int(part["row"][0] >> FILE_SHIFT), _File(range(start, start), part["batch"][0], []))
            start += len(part)
            file.rows = range(file.rows.start, start)
            lasts = part[np.append(np.diff(part["episode"]) != 0, True)]
            file.labels.append(lasts["episode"].copy())
            file.has_open_rows |= bool(np.isnan(_outcomes(rows, lasts)).any())
    return files


def _kept_blocks(rows: RowFile, files: dict[int, _File], dropped: np.ndarray) -> Iterator[np.ndarray]:
    for file in files.values():
        start = file.rows.start
        for block in rows.blocks(file.rows):
            block["batch"] = file.batch
            first, stop = dropped.searchsorted([start, start + len(block)])
            yield np.delete(block, dropped[first:stop] - start) if stop > first else block
            start += len(block)


def _earliest_sharing(rows: RowFile, hash_block: Callable[[np.ndarray], np.ndarray]) -> dict[int, int]:
    """For each file with a hash that earlier files have, the first of those. The hashes are sorted a part at a time."""
    count = len(rows) // PARTITION_ROWS + 1
    paths = [rows.path.with_name(f"hashes-{number}") for number in range(count)]
    for block in rows.blocks():
        pairs = np.column_stack([hash_block(block), block["row"] >> FILE_SHIFT])
        parts = (pairs[:, 0] % (2**31 - 1) % count).astype(np.int16)
        ends = np.bincount(parts, minlength=count).cumsum()
        for path, part in zip(paths, np.split(pairs[parts.argsort(kind="stable")], ends), strict=False):
            with path.open("ab") as file:
                file.write(part.data)
    earliest = np.arange(len(rows.files))
    for path in paths:
        hashes, numbers = np.fromfile(path, np.int64).reshape(-1, 2).T
        path.unlink()
        if _count_distinct(hashes) < len(hashes):
            _, firsts, groups = np.unique(hashes, return_index=True, return_inverse=True)
            np.minimum.at(earliest, numbers, numbers[firsts][groups])
    return {number: first for number, first in enumerate(earliest.tolist()) if first < number}


def holds_all(new: RowFile, old: RowFile) -> bool:
    """Whether every row of `old` is in `new`, at least as often. An open row may have been filled in."""
    if not old.formats.keys() <= new.formats.keys():
        return False
    wanted, held = (_hash_rows(rows, list(old.formats), range(len(rows))) for rows in (old, new))
    needed, counts = np.unique(np.delete(wanted["values"], _filled_in(old, new, wanted, held)[0]), return_counts=True)
    values = np.sort(held["values"])
    return bool((values.searchsorted(needed, side="right") - values.searchsorted(needed) >= counts).all())


def hash_each_row(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """Numbers count as float32, since exports differ in their last digits."""
    hashes = np.zeros(len(arrays[0]), np.uint64)
    for array in arrays:
        words = array.reshape(len(array), -1)
        if array.dtype.kind == "f":
            with np.errstate(over="ignore"):
                words = words.astype(np.float32) + np.float32(0)  # One zero, and one NaN.
            words = np.where(np.isnan(words), np.float32("nan"), words).view(np.uint32)
        words = words.astype(np.uint64)
        hashes = (hashes ^ (hashes >> 29)) * np.uint64(_MIX) + (words ^ (words >> 16)) @ _weights(words.shape[1])
    return hashes.view(np.int64)


@functools.cache
def _weights(count: int) -> np.ndarray:
    return np.random.default_rng(count).integers(2**64, size=count, dtype=np.uint64) | 1


def _value_hashes(rows: RowFile, block: np.ndarray, names: Sequence[str]) -> np.ndarray:
    """A category counts by its name, since two row files may number it differently."""
    arrays = []
    for name in names:
        values = block["values"][name]
        if rows.columns[name].is_text:
            values = by_position(np.array([*(hash(identity(code)) for code in rows.columns[name].codes), 0]), values)
        arrays.append(values)
    return hash_each_row(arrays)


def _key_hashes(rows: RowFile, block: np.ndarray) -> np.ndarray:
    keys = block["episode"] * _MIX
    if "time" in rows.roles:
        keys += np.nan_to_num(block["time"][:, rows.times["time"].readings[0]], nan=np.inf).view(np.int64)
    return keys


def _seen_hashes(rows: RowFile, block: np.ndarray) -> np.ndarray:
    return _key_hashes(rows, block) * _MIX + _value_hashes(rows, block, rows.roles["observation"])


def _whole_hashes(rows: RowFile, block: np.ndarray) -> np.ndarray:
    return _key_hashes(rows, block) * _MIX + _value_hashes(rows, block, list(rows.formats))


def _hash_rows(rows: RowFile, names: Sequence[str], span: range) -> np.ndarray:
    hashes = np.zeros(len(span), _HASHES)
    hashes["position"] = np.arange(span.start, span.stop)
    done = 0
    for block in rows.blocks(span):
        part = hashes[done : done + len(block)]
        part["label"] = block["episode"]
        part["key"] = _key_hashes(rows, block)
        part["seen"] = _seen_hashes(rows, block)
        part["values"] = _value_hashes(rows, block, names)
        part["is_open"] = np.isnan(_outcomes(rows, block)).any(axis=1)
        done += len(block)
    return hashes


def _outcomes(rows: RowFile, records: np.ndarray) -> np.ndarray:
    """What a logger may write later than the observation."""
    names = columns_of(rows.roles, "action", "reward", "next_observation")
    return as_matrix(
        [records["values"][name] for name in names if records["values"][name].dtype.kind == "f"], len(records)
    )


def _whole(hashes: np.ndarray) -> np.ndarray:
    return hashes["key"] * _MIX + hashes["values"]


def _has_unique_keys(hashes: np.ndarray) -> bool:
    """A coarse clock gives several rows one time."""
    return _count_distinct(hashes["key"]) == _count_distinct(_whole(hashes))


def _repeats(rows: RowFile, old: np.ndarray, new: np.ndarray, is_keyed: bool, numbering_restarts: bool) -> np.ndarray:
    """The positions of the new rows that repeat old ones, and of the open old rows that new ones fill in."""
    filled, fillers = _filled_in(rows, rows, old, new)
    positions = old["position"][filled]
    closed = np.delete(old, filled) if len(filled) else old
    repeated = np.zeros(len(new), bool)
    if len(closed):
        repeated = _repeated_rows(rows, closed, new, is_keyed, numbering_restarts)
    if len(filled) and not repeated.any():
        # Only an export that begins with that row, in a log whose rows vary, can share nothing else.
        _, firsts = np.unique(new["label"], return_index=True)
        is_varied = _count_distinct(old["seen"] - old["key"] * _MIX) > 0.9 * len(old)
        if not (np.isin(fillers, firsts).all() and (is_varied or (is_keyed and not numbering_restarts))):
            return positions[:0]
    return np.concatenate([new["position"][repeated], positions])


def _filled_in(old_rows: RowFile, new_rows: RowFile, old: np.ndarray, new: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The open rows that are the last of their labels, and the new rows that have all that those have, and more."""
    filled = []
    fillers = []
    if old["is_open"].any() and len(new):
        _, from_the_end = np.unique(old["label"][::-1], return_index=True)
        lasts = len(old) - 1 - from_the_end
        lasts = lasts[old["is_open"][lasts]]
        matches = np.flatnonzero(_among(new["seen"], old["seen"][lasts]))
        by_seen = collections.defaultdict(list)
        for match in matches.tolist():
            by_seen[new["seen"][match]].append(match)
        for last in lasts.tolist():
            candidates = [match for match in by_seen[old["seen"][last]] if new["values"][match] != old["values"][last]]
            if not candidates:
                continue
            before = _outcomes(old_rows, old_rows.records([old["position"][last]]))
            after = _outcomes(new_rows, new_rows.records(new["position"][candidates]))
            if before.shape[1] == after.shape[1]:
                agrees = (np.isclose(before, after, rtol=1e-6, atol=0) | np.isnan(before)).all(axis=1)
                agrees &= np.isnan(after).sum(axis=1) < np.isnan(before).sum()
                filled += [last] * bool(agrees.any())
                fillers += np.array(candidates)[agrees][:1].tolist()
    return np.array(filled, np.int64), np.array(fillers, np.int64)


def _count_distinct(hashes: np.ndarray) -> int:
    return int(np.count_nonzero(np.diff(np.sort(hashes)))) + 1


def _among(hashes: np.ndarray, others: np.ndarray) -> np.ndarray:
    """As `np.isin`, which would sort both."""
    if not len(others):
        return np.zeros(len(hashes), bool)
    ordered = np.sort(others)
    return ordered[ordered.searchsorted(hashes) % len(ordered)] == hashes


def _repeated_rows(
    rows: RowFile, old: np.ndarray, new: np.ndarray, is_keyed: bool, numbering_restarts: bool
) -> np.ndarray:
    """Which rows of a new file repeat old ones. None do if they only match by chance."""
    known = _among(_whole(new), _whole(old))
    is_first = np.append(True, np.diff(new["label"]) != 0)
    if not (is_keyed or known[is_first].any() or known[-1] or (known[:-1] & known[1:]).any()):
        return np.zeros_like(known)
    old_values = np.sort(old["values"])
    is_varied = np.count_nonzero(np.diff(old_values)) + 1 > 0.9 * len(old_values)
    # In a log whose rows vary, values that occurred only once do not come again by chance.
    counts = old_values.searchsorted(new["values"], "right") - old_values.searchsorted(new["values"])
    telling = known & is_varied & (counts == 1)
    if is_keyed:
        repeated = known
        conflicts = _among(new["key"], old["key"]) & ~known
        is_long_enough = repeated.sum() >= SURE_OVERLAP or not numbering_restarts
        is_overlap = is_long_enough and repeated.sum() > 10 * conflicts.sum()
    else:
        repeated = _aligned_rows(old, new)
        stray = telling & ~repeated
        leads_into_old = stray[-1] and _whole(new[-1:])[0] == _whole(old)[(old["label"] == new["label"][-1]).argmax()]
        is_overlap = repeated.sum() >= SURE_OVERLAP or telling[repeated].any() or leads_into_old
        # A lone known row may be a fixed first state.
        conflicts = stray if is_overlap else np.append(stray[:-1] & stray[1:], False)
    if not conflicts.any():
        return repeated & (is_overlap or telling[repeated].any())
    if not is_overlap and not (telling[:-1] & telling[1:]).any():
        return np.zeros_like(known)
    place = rows.place(rows.records([new["position"][conflicts.argmax()]])["row"][0])
    if is_keyed:
        fault = f"the files overlap, but {place} has other values than the earlier file has at that time"
        raise BadData(fault, f"If it corrects that file, import the corrected log with --force. {_APART}")
    fault = f"{place} repeats an earlier file, but the two do not join up end to start"
    raise BadData(fault, f"Give the files oldest first, or import one export that holds it all. {_APART}")


def _require_other_values(rows: RowFile, old: np.ndarray, new: np.ndarray) -> None:
    """Refuse new rows that have the labels and times of old ones, and their values but for rounding."""
    _, old_rows, new_rows = np.intersect1d(old["key"], new["key"], return_indices=True)
    if len(new_rows) < 8:
        return
    before = rows.records(old["position"][old_rows[:64]])
    after = rows.records(new["position"][new_rows[:64]])
    for name in rows.roles["observation"] + rows.roles["action"]:
        values = np.nan_to_num(before["values"][name].astype(np.float64))
        if (abs(np.nan_to_num(after["values"][name]) - values) > 0.01 * values.std(axis=0)).any():
            return
    fault = f"{rows.place(after['row'].min())} and other rows are nearly those of an earlier file, but not the same"
    raise BadData(fault, f"If it is the same log, rounded or corrected, import only one of them. {_APART}")


def _aligned_rows(old: np.ndarray, new: np.ndarray) -> np.ndarray:
    """With no time to go by: under each label, the first new rows that the old ones contain, or end with."""
    old_rows = _rows_by_label(old["label"], new["label"])
    old_hashes = _whole(old)
    new_hashes = _whole(new)
    repeated = np.zeros(len(new_hashes), bool)
    aligned_labels = 0
    for label, new_rows in _rows_by_label(new["label"], old["label"]).items():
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


def _runs_on(rows: RowFile, old_labels: np.ndarray, new_labels: np.ndarray) -> bool:
    """With no time to go by: whether the labels that a file shares with its batch name the same episodes."""
    shared = np.intersect1d(old_labels, new_labels)
    if new_labels[0] == old_labels[0]:
        return False
    if len(shared) == 1 and shared[0] == old_labels[-1] == new_labels[0]:
        return True
    if len(shared) and not rows.roles.keys() & {"time", "next_observation", *FLAG_ROLES}:
        raise BadData(
            "two of its files have an episode label in common, and no column says whether, or in what order, they join",
            f"Name a column with --time, or put each episode's rows together. {_APART}",
        )
    return not len(shared)
