"""The options of an import, and the import file that repeats them. The command's flags are made from this model."""

import io
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import yaml
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from offline_rl._core.errors import OfflineRLError, check_format_version, did_you_mean
from offline_rl._core.values import AnyCase, Whole
from offline_rl._core.yaml_files import normal_key, read_yaml

IMPORT_FILE = "import.yaml"
FORMAT_VERSION = 1
MAX_CHARACTERS = 2000
"""For a formula, or for one name or wildcard."""
SECONDS = {"ms": 1e-3, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400, "w": 604800}


def split_names(names: str | Sequence[str] | None) -> Sequence[str]:
    if isinstance(names, str):
        return [name.strip() for name in names.split(",")]
    return names or ()


def _short(names: Any) -> Any:
    if any(len(name) > MAX_CHARACTERS for name in split_names(names)):
        raise ValueError(f"it is over the limit of {MAX_CHARACTERS:,} characters")
    return names


def _bounds(value: Any) -> Any:
    if value == "data":
        return value
    try:
        low, high = map(float, split_names(value) if isinstance(value, str) else value)
    except (ValueError, TypeError):
        raise ValueError("it is not a pair of bounds; write them as in --action-bounds=-2,2") from None
    if not -1e38 < low < high < 1e38:
        raise ValueError("the bounds are not a range; give finite ones, low first")
    return low, high


def _tokens(value: Any) -> tuple[str, ...]:
    items = value if isinstance(value, list | tuple | range) else [value]
    return tuple(token for item in items for token in split_names(str(item)) if token)


def _size(value: Any) -> Any:
    return re.split(r"\s*[x,]\s*", value.lower()) if isinstance(value, str) else value


def _duration(value: str) -> str:
    if not re.fullmatch(rf"none|\d+(\.\d*)?\s*({'|'.join(SECONDS)})?", value.lower()):
        raise ValueError("write it as 90s, 15min, 2h or 3d, as a number in the time column's units, or as none")
    return value.lower()


def _encoding(name: str) -> str:
    try:
        io.TextIOWrapper(io.BytesIO(), name)
    except LookupError:
        raise ValueError("it is no text encoding; write it as utf-8, cp1252 or utf-16") from None
    return name


def _option(metavar: str | None, description: str, default: Any = None) -> Any:
    return Field(default, title=metavar, description=description)


Names = Annotated[str | tuple[str, ...] | None, AfterValidator(_short)]
Name = Annotated[str | None, AfterValidator(lambda text: text and _short([text])[0])]
Tokens = Annotated[tuple[str, ...], BeforeValidator(_tokens)]
Count = Annotated[int, Field(ge=1), Whole]
Side = Annotated[int, Field(ge=1, le=4096)]
Bounds = Annotated[tuple[float, float] | Literal["data"], BeforeValidator(_bounds)]
ImageSize = Annotated[tuple[Side, Side], BeforeValidator(_size)]
Duration = Annotated[str, AfterValidator(_duration)]
Encoding = Annotated[str, AfterValidator(_encoding)]
ActionType = Annotated[Literal["continuous", "discrete"], AnyCase]
Ends = Annotated[Literal["terminal", "truncated"], AnyCase]
Period = Annotated[Literal["hour", "day", "week", "month", "year"], AnyCase]
RowLayout = Annotated[Literal["standard", "arrival", "autoreset", "goal-flags", "one-step"], AnyCase]


class ImportOptions(BaseModel):
    """The keywords of `import_log`, which are also the flags of `offline-rl import` and the keys of an import file."""

    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True)

    observation: Names = _option("COLUMNS", "Names or wildcards, joined by commas.")
    action: Names = _option("COLUMNS", "Names or wildcards, joined by commas.")
    next_observation: Names = _option("COLUMNS", "`none` uses the following row.")
    reward: Name = _option("COLUMN", "A column, a formula such as '-abs(next(room) - 21)', or none.")
    terminated: Name = _option("COLUMN", "True where the task itself ended.")
    truncated: Name = _option("COLUMN", "True where the episode was cut off.")
    episode: Names = _option("COLUMNS", "The episode's label.")
    time: Names = _option("COLUMNS", "Orders the rows, and shows gaps.")
    action_mask: Names = _option("COLUMNS", "1 for each action that was legal.")
    next_action_mask: Names = _option("COLUMNS", "The same, after the step.")
    propensity: Name = _option("COLUMN", "The logging policy's probability of its action, or a formula.")
    categorical: Names = _option("COLUMNS", "Columns whose numbers are categories.")
    missing: Tokens = _option("TOKENS", "Words or numbers that mark a missing value; COLUMN=TOKEN for one column.", ())
    fill_forward: Count | None = _option("N", "A missing observation keeps its last value for N rows.")
    action_type: ActionType | None = _option("continuous|discrete", "For every action column.")
    action_bounds: Bounds | None = _option("LOW,HIGH", "Or `data`, the default without --env.")
    action_codes: Tokens = _option("CODES", "Every choice of a discrete action, in its mask's order.", ())
    row_layout: RowLayout | None = _option("LAYOUT", "standard, arrival, autoreset, goal-flags or one-step.")
    ends: Ends | None = _option("terminal|truncated", "What each episode's end is.")
    time_limit: Count | None = _option("N", "Episodes this long were cut off.")
    cut: Count | Period | None = _option("LENGTH", "Cut into N steps, or by hour, day, week, month or year.")
    max_gap: Duration | None = _option("TIME", "The longest step, such as 2h, or none.")
    split_at_jumps: bool = _option(None, "Take a jump in the observation for a reset.", False)
    time_format: Name = _option("FORMAT", "How dates are written, such as '%d/%m/%Y %H:%M'.")
    decimal: Literal[".", ","] | None = _option(".|,", "A CSV file's decimal mark.")
    encoding: Encoding | None = _option("NAME", "How text is encoded, such as cp1252 or utf-16, if not as UTF-8.")
    sheet: Name = _option("NAME", "A spreadsheet's sheet.")
    image_size: ImageSize | None = _option("HxW", "Scale a LeRobot dataset's cameras, as to 96x128.")
    env: Name = _option("ID", "A Gymnasium environment to evaluate in.")
    d4rl: Name = _option("NAME", "Which official D4RL file it is, or none.")
    infos: bool = _option(None, "Keep the numeric infos too.", False)
    drop_invalid: bool = _option(None, "Leave out transitions with NaN or infinity.", False)


def parse_options(choices: Mapping[str, Any]) -> ImportOptions:
    for key in choices:
        if key not in ImportOptions.model_fields:
            hint = did_you_mean(key[:100], ImportOptions.model_fields)
            raise OfflineRLError(f"{key[:100]!r} is not a choice of an import.{hint} See `offline-rl import --help`.")
    try:
        return ImportOptions(**{key: value for key, value in choices.items() if value is not None})
    except ValidationError as error:
        key = str(error.errors()[0]["loc"][0])
        messages = [fault["msg"].removeprefix("Value error, ") for fault in error.errors() if fault["loc"][0] == key]
        reason = ", or ".join(text[0].lower() + text[1:] for text in dict.fromkeys(messages))
        raise OfflineRLError(f"{flag(key)} {choices[key]!r:.100} is not valid: {reason}.") from None


def choices_of(options: ImportOptions) -> dict[str, Any]:
    """The options that differ from the defaults."""
    return options.model_dump(mode="json", exclude_defaults=True)


def flag(key: str) -> str:
    return f"--{key.replace('_', '-')}"


class ImportFile(NamedTuple):
    name: str | None
    files: list[Path]
    choices: dict[str, Any]

    @classmethod
    def read(cls, path: Path) -> "ImportFile":
        """A relative path in it starts from the file's own folder."""
        values = {normal_key(key): value for key, value in read_yaml(path).items()}
        check_format_version(path, values.pop("format_version", None), FORMAT_VERSION)
        name = values.pop("name", None)
        files = values.pop("files", None) or []
        if not isinstance(files, list):
            files = [files]
        try:
            choices = choices_of(parse_options(values))
        except OfflineRLError as error:
            raise OfflineRLError(f"In {path}: {error}") from None
        return cls(name and str(name), [path.parent / str(file) for file in files], choices)

    def text(self) -> str:
        files = list(dict.fromkeys(str(path.absolute()) for path in self.files))
        values = {"format_version": FORMAT_VERSION, "name": self.name, "files": files, **self.choices}
        listing = yaml.safe_dump(values, sort_keys=False, allow_unicode=True)
        return f"# To import these files again: offline-rl import --config FILE --force\n{listing}"
