"""An import's choices, and the small file that repeats them."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import yaml
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from offline_rl._core.errors import OfflineRLError, did_you_mean, too_new
from offline_rl._core.values import AnyCase, Whole
from offline_rl._core.yaml_files import normal_key, read_yaml
from offline_rl._schema.manifest import Reference

FILE_NAME = "import.yaml"
FORMAT_VERSION = 1
SECONDS = {"ms": 1e-3, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400, "w": 604800}

Names = str | tuple[str, ...] | None
"""Column names or wildcards, in a list or joined by commas; or `none`."""


def _bounds(value: Any) -> Any:
    if value is None or value == "data":
        return value
    try:
        low, high = map(float, value.split(",") if isinstance(value, str) else value)
    except (ValueError, TypeError):
        raise ValueError("it is not a pair of bounds; write them as in --action-bounds=-2,2") from None
    if not -1e38 < low < high < 1e38:
        raise ValueError("the bounds are not a range; give finite ones, low first")
    return low, high


def _tokens(value: Any) -> Any:
    values = value if isinstance(value, list | tuple) else [] if value is None else [value]
    return tuple(part.strip() for one in values for part in str(one).split(",") if part.strip())


def _size(value: Any) -> Any:
    return re.split(r"\s*[x,]\s*", value.lower()) if isinstance(value, str) else value


def _gap(value: Any) -> Any:
    if value is not None and not re.fullmatch(rf"none|\d+\.?\d*\s*({'|'.join(SECONDS)})?", str(value).lower()):
        raise ValueError("write it as 90s, 15min, 2h or 3d, as a number in the time column's units, or as none")
    return value if value is None else str(value).lower()


Count = Annotated[int, Field(ge=1), Whole]
Side = Annotated[int, Field(ge=1, le=4096)]
Period = Literal["hour", "day", "week", "month", "year"]
Layout = Literal["standard", "arrival", "autoreset", "goal-flags", "one-step"]


class Options(BaseModel):
    """One field for each flag of `import`, whose help describes it."""

    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True)

    observation: Names = None
    action: Names = None
    next_observation: Names = None
    reward: str | None = None
    terminated: str | None = None
    truncated: str | None = None
    episode: Names = None
    time: Names = None
    action_mask: Names = None
    next_action_mask: Names = None
    propensity: str | None = None
    categorical: Names = None
    missing: Annotated[tuple[str, ...], BeforeValidator(_tokens)] = ()
    fill_forward: Count | None = None
    action_type: Annotated[Literal["continuous", "discrete"] | None, AnyCase] = None
    action_bounds: Annotated[tuple[float, float] | Literal["data"] | None, BeforeValidator(_bounds)] = None
    action_codes: Annotated[tuple[str, ...], BeforeValidator(_tokens)] = ()
    row_layout: Annotated[Layout | None, AnyCase] = None
    ends: Annotated[Literal["terminal", "truncated"] | None, AnyCase] = None
    time_limit: Count | None = None
    cut: Annotated[Count | Period | None, AnyCase] = None
    max_gap: Annotated[str | None, BeforeValidator(_gap)] = None
    split_at_jumps: bool = False
    time_format: str | None = None
    decimal: Literal[".", ","] | None = None
    sheet: str | None = None
    image_size: Annotated[tuple[Side, Side] | None, BeforeValidator(_size)] = None
    env: str | None = None
    d4rl: str | None = None
    infos: bool = False
    drop_invalid: bool = False

    # These follow from `env` and `d4rl`.
    environment: dict[str, Any] | None = Field(None, exclude=True)
    reference: Reference | None = Field(None, exclude=True)
    notes: tuple[str, ...] = Field((), exclude=True)

    def __init__(self, **values: Any) -> None:
        try:
            super().__init__(**values)
        except ValidationError as error:
            key = str(error.errors()[0]["loc"][0])
            reasons = dict.fromkeys(
                e["msg"].removeprefix("Value error, ") for e in error.errors() if e["loc"][0] == key
            )
            reason = ", or ".join(text[0].lower() + text[1:] for text in reasons)
            raise OfflineRLError(f"{flag(key)} {values[key]!r} is not valid: {reason}.") from None

    @classmethod
    def chosen(cls, choices: Mapping[str, Any]) -> "Options":
        known = [name for name, field in cls.model_fields.items() if not field.exclude]
        for key in choices:
            if key not in known:
                raise OfflineRLError(
                    f"{key!r} is not a choice of an import.{did_you_mean(key, known)} See `offline-rl import --help`."
                )
        return cls(**{key: value for key, value in choices.items() if value is not None})

    def choices(self) -> dict[str, Any]:
        """What differs from the defaults."""
        return self.model_dump(mode="json", exclude_defaults=True)

    @property
    def drops_missing(self) -> bool:
        return bool(self.drop_invalid or self.missing or self.fill_forward)

    def column_words(self) -> list[str]:
        """What may be column names, for finding the header line."""
        given = self.observation, self.action, self.reward, self.episode, self.time, self.terminated
        return [name for names in given if names for name in (names.split(",") if isinstance(names, str) else names)]


def flag(key: str) -> str:
    return f"--{key.replace('_', '-')}"


def as_yaml(name: str, files: Sequence[str], options: Options) -> str:
    values = {"format_version": FORMAT_VERSION, "name": name, "files": list(files), **options.choices()}
    listing = yaml.safe_dump(values, sort_keys=False, allow_unicode=True)
    return f"# To repeat this import: offline-rl import --config FILE --force\n{listing}"


def read_choices(path: Path) -> tuple[str | None, list[Path], dict[str, Any]]:
    """The dataset's name, its files, and the other choices. A relative path starts from the file's own folder."""
    values = {normal_key(key): value for key, value in read_yaml(path).items()}
    if (version := str(values.pop("format_version", FORMAT_VERSION))) != str(FORMAT_VERSION):
        raise too_new(path, version, FORMAT_VERSION)
    name, files = values.pop("name", None), values.pop("files", None) or []
    paths = [path.parent / str(file) for file in (files if isinstance(files, list) else [files])]
    try:
        return name and str(name), paths, Options.chosen(values).choices()
    except OfflineRLError as error:
        raise OfflineRLError(f"In {path}: {error}") from None
