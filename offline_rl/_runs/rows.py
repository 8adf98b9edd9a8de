"""Append-only JSON Lines files."""

import contextlib
import dataclasses
import json
import os
from pathlib import Path
from typing import Any

from offline_rl._config.files import write_atomically

Row = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class RowFile:
    path: Path

    def read(self) -> list[Row]:
        """Every whole row. A line that a crash cut short is passed over."""
        rows = []
        with contextlib.suppress(FileNotFoundError), self.path.open("rb") as file:
            for line in file:
                with contextlib.suppress(ValueError):
                    if line.endswith(b"\n") and isinstance(row := json.loads(line), dict) and "step" in row:
                        rows.append(row)
        return rows

    def append(self, row: Row) -> None:
        with self.path.open("a") as file:
            file.write(json.dumps(row) + "\n")

    def sync(self) -> None:
        with self.path.open("a") as file:
            os.fsync(file.fileno())

    def replace(self, rows: list[Row]) -> None:
        write_atomically(self.path, "".join(json.dumps(row) + "\n" for row in rows))

    def drop_after(self, step: int) -> None:
        self.replace([row for row in self.read() if row["step"] <= step])
