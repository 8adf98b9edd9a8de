"""Records: frozen, validated values that are stored as JSON with their format's version."""

from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ConfigDict

from offline_rl._core.errors import OfflineRLError, check_format_version, first_line
from offline_rl._core.files import read_json


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, protected_namespaces=())  # Pydantic 2.9 warns of `model_*` fields.


Kind = TypeVar("Kind", bound=Record)


def read_record(path: Path, kind: type[Kind], newest: int, fix: str, **limit: int) -> Kind:
    values = read_json(path, fix, **limit)
    check_format_version(path, values.get("format_version"), newest)
    try:
        return kind.model_validate(values)
    except ValueError as error:
        raise OfflineRLError(f"{path} is damaged ({first_line(error)}). {fix}") from None
