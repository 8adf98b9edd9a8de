"""Append-only JSON Lines files, one row a logged step."""

import contextlib
import dataclasses
import hashlib
import json
import os
from pathlib import Path
from typing import Any

from offline_rl._core.errors import OfflineRLError
from offline_rl._core.files import write_atomically, write_json

Row = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class RowFile:
    path: Path
    required: tuple[str, ...] = ()
    """Keys that every row has, besides `step`."""

    @property
    def _seal(self) -> Path:
        """Holds the length and the hash that the file had at the last checkpoint."""
        return self.path.with_suffix(".seal")

    def read(self) -> list[Row]:
        """Every whole row. A last line that a crash cut short is passed over, and any other damage is refused."""
        content = self._content()
        if not self._matches_seal(content):
            content = self._content()  # A resume may have been rewriting both files just then.
        if not self._matches_seal(content):
            raise OfflineRLError(
                f"{self.path} was {'edited' if self.path.exists() else 'deleted'} after training wrote it. Restore it "
                f"from a copy, or delete {self._seal} to accept it as it is."
            )
        # A power cut can leave zeros where the rows after the last checkpoint were.
        lines = content.partition(b"\0")[0].split(b"\n")[:-1]
        return [self._parsed(line, number) for number, line in enumerate(lines, 1) if line.strip()]

    def _content(self) -> bytes:
        with contextlib.suppress(FileNotFoundError):
            return self.path.read_bytes()
        return b""

    def _matches_seal(self, content: bytes) -> bool:
        try:
            seal = json.loads(self._seal.read_bytes())
            return hashlib.sha256(content[: seal["bytes"]]).hexdigest() == seal["sha256"]
        except (OSError, ValueError, KeyError, TypeError):
            return not self._seal.exists()

    def _parsed(self, line: bytes, number: int) -> Row:
        with contextlib.suppress(ValueError, RecursionError):
            row = json.loads(line)
            if isinstance(row, dict) and type(row.get("step")) is int and all(key in row for key in self.required):
                return row
        raise OfflineRLError(
            f"{self.path}, line {number}, is not a row as training writes them. Restore the file from a copy, or "
            "delete that line."
        )

    def append(self, row: Row) -> None:
        with self.path.open("a") as file:
            file.write(json.dumps(row) + "\n")

    def seal(self) -> None:
        """Make the rows so far survive a power cut, and any later edit of them show."""
        with self.path.open("a") as file:
            os.fsync(file.fileno())
        content = self._content()
        write_json(self._seal, {"bytes": len(content), "sha256": hashlib.sha256(content).hexdigest()})

    def replace(self, rows: list[Row]) -> None:
        self._seal.unlink(missing_ok=True)
        write_atomically(self.path, "".join(json.dumps(row) + "\n" for row in rows))

    def drop_after(self, step: int) -> None:
        self.replace([row for row in self.read() if row["step"] <= step])
