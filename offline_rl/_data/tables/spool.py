"""A log's rows, checked and copied to scratch space in episode order, with little in memory."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from offline_rl._config.messages import progress
from offline_rl._data.episodes import DROP_HINT, BadData
from offline_rl._data.tables.mapping import LABEL_ROLES, Columns
from offline_rl._data.tables.table import Chunk, Table, rows_per_chunk
from offline_rl._data.tables.times import TimeReader

FLAG_ROLES = ("terminated", "truncated", "done", "start", "end")
HUGE = 1e12
MOST_NAMED = 5
_FLOAT32_MAX = float(np.finfo(np.float32).max)


class Spool:
    """Records hold one field for each column used, `row`, and `episode`, the index of its label."""

    def __init__(self, table: Table, columns: Columns, extra: list[str], path: Path, drop_invalid: bool) -> None:
        self.table, self.columns, self.path = table, columns.roles, path
        self.roles = {name: role for role, names in columns.roles.items() for name in names} | dict.fromkeys(
            extra, "info"
        )
        self.fields = {name: f"c{index}" for index, name in enumerate(self.roles)}
        self.labels: dict[object, int] = {}
        self.counts = np.zeros(0, dtype=np.int64)
        self.interleaved = False
        self.huge: list[str] = []
        self.dtype = np.dtype([])
        self.action_values: set[float] = set()
        """The distinct actions, while they are few single whole numbers."""
        self.whole_actions = len(columns.roles["action"]) == 1
        self._invalid: list[str] = []
        self._last_episode = 0
        self._times = TimeReader("".join(columns.roles.get("time", [])), table.row_word)
        self._fill()
        if self._invalid and not drop_invalid:
            raise BadData("; ".join(self._invalid + self.huge), f"Mend them. {DROP_HINT}")
        if self.interleaved:
            self._put_in_order()

    def blocks(self) -> Iterator[np.ndarray]:
        with self.path.open("rb") as file:
            while len(block := np.fromfile(file, self.dtype, rows_per_chunk(self.dtype.itemsize))):
                yield block

    def column(self, records: np.ndarray, role: str) -> np.ndarray:
        """The role's one column; all false if the log has none."""
        return records[self.fields[self.columns[role][0]]] if role in self.columns else np.zeros(len(records), bool)

    def _fill(self) -> None:
        rows, text = 0, [name for name, role in self.roles.items() if role in LABEL_ROLES]
        with self.path.open("wb") as file, progress("reading", self.table.expected_rows, "rows") as report:
            for chunk in self.table.chunks(list(self.roles), text):
                columns = {field: self._checked(name, chunk) for name, field in self.fields.items()}
                episodes = next((columns[self.fields[n]] for n, role in self.roles.items() if role == "episode"), None)
                columns |= {"row": chunk.rows, "episode": np.zeros_like(chunk.rows) if episodes is None else episodes}
                layout = np.dtype([(field, values.dtype, values.shape[1:]) for field, values in columns.items()])
                self.dtype = self.dtype if rows else layout
                records = np.empty(len(chunk.rows), self.dtype)
                for name, field in [*self.fields.items(), ("", "row"), ("", "episode")]:
                    if layout[field].shape != self.dtype[field].shape:
                        raise BadData(f"{name!r} changes shape near {self.table.row_word} {chunk.rows[0]}")
                    records[field] = columns[field]
                self._count(records["episode"])
                file.write(records.tobytes())
                report(rows := rows + len(records))
        if not rows:
            raise BadData("it has no rows")

    def _count(self, episodes: np.ndarray) -> None:
        self.interleaved |= bool((np.diff(episodes, prepend=self._last_episode) < 0).any())
        self._last_episode = episodes[-1]
        if len(self.counts) <= episodes.max():
            self.counts = np.pad(self.counts, (0, episodes.max() + 1))
        np.add.at(self.counts, episodes, 1)

    def _checked(self, name: str, chunk: Chunk) -> np.ndarray:
        role, values = self.roles[name], chunk.columns[name]
        if role not in ("observation", "next_observation", "action", "info"):
            if values.size != len(values):
                raise BadData(f"{name!r} has {values.size // len(values)} values a row, and the {role} is one")
            values = values.reshape(-1)
        if role == "episode":
            return self._episode_indices(name, values, chunk)
        if role == "time":
            return self._times.read(values, chunk.rows)
        if values.dtype.kind not in "biuf":
            raise BadData(f"{name!r} holds {values.dtype} values, not numbers", "Name other columns; see --help.")
        if role in FLAG_ROLES:
            if (wrong := (values != 0) & (values != 1)).any():
                raise BadData(f"{self._cells(name, values, wrong, chunk)[0]}, and a flag is 0, 1, true or false")
            return values.astype(bool)
        if values.dtype.kind == "f" and role != "info" and not (abs(values) < np.float64(HUGE)).all():
            invalid = ~(abs(values) <= np.float64(_FLOAT32_MAX))
            self._invalid = (self._invalid + self._cells(name, values, invalid, chunk))[:MOST_NAMED]
            self.huge = (self.huge + self._cells(name, values, (abs(values) >= HUGE) & ~invalid, chunk))[:MOST_NAMED]
        if role == "action" and self.whole_actions:
            finite = values[np.isfinite(values)]
            self.whole_actions = values.size == len(values) and bool((finite % 1 == 0).all())
            self.action_values |= set(np.unique(finite).tolist()) if len(self.action_values) < 10_000 else set()
        return values

    def _cells(self, name: str, values: np.ndarray, where: np.ndarray, chunk: Chunk) -> list[str]:
        return [
            f"{self.table.row_word} {chunk.rows[place[0]]}, column {name!r}{place[1:].tolist() or ''} "
            f"{'is empty or NaN' if values[*place] != values[*place] else f'holds {values[*place]}'}"
            for place in np.argwhere(where)[:MOST_NAMED]
        ]

    def _episode_indices(self, name: str, values: np.ndarray, chunk: Chunk) -> np.ndarray:
        indices = []
        for row, label in zip(chunk.rows, values.tolist(), strict=True):
            if label in ("", None) or label != label:
                raise BadData(
                    f"{self.table.row_word} {row}, column {name!r} names no episode", "Fill it in on every row."
                )
            indices.append(self.labels.setdefault(label, len(self.labels)))
        return np.array(indices)

    def _put_in_order(self) -> None:
        """A counting sort from one file to another, which keeps the order within each episode."""
        ordered, next_place = self.path.with_suffix(".ordered"), self.counts.cumsum() - self.counts
        with ordered.open("wb") as file:
            for block in self.blocks():
                block = block[block["episode"].argsort(kind="stable")]
                for part in np.split(block, np.flatnonzero(np.diff(block["episode"])) + 1):
                    episode = part["episode"][0]
                    file.seek(int(next_place[episode]) * self.dtype.itemsize)
                    file.write(part.tobytes())
                    next_place[episode] += len(part)
        ordered.replace(self.path)
