"""Reading a JSON file that carries its format's version."""

from pathlib import Path
from typing import TypeVar

from offline_rl._core.errors import OfflineRLError, first_line, too_new
from offline_rl._core.files import read_json
from offline_rl._schema.manifest import Record

Kind = TypeVar("Kind", bound=Record)


def read_record(path: Path, kind: type[Kind], newest: int, fix: str, **limit: int) -> Kind:
    values = read_json(path, fix, **limit)
    if isinstance(version := values.get("format_version"), int) and version > newest:
        raise too_new(path, version, newest)
    try:
        return kind.model_validate(values)
    except ValueError as error:
        raise OfflineRLError(f"{path} is damaged ({first_line(error)}). {fix}") from None
