"""Cluster profiles: what each job asks SLURM for."""

import math
import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

from offline_rl._core.errors import OfflineRLError, did_you_mean
from offline_rl._core.paths import bundled
from offline_rl._core.values import Count, Nullable, OptionalText, PositiveCount, Strict, validated
from offline_rl._core.yaml_files import normal_key, read_yaml

# submitit finds its files through these, so a profile cannot change them.
FIXED_DIRECTIVES = ("array", "output", "error")
_SBATCH_NAMES = {"mem": "memory", "cpus_per_task": "cpus", "gres": "gpus", "timeout_min": "time"}


def _minutes(value: Any) -> int:
    text = str(value).strip().lower()
    if match := re.fullmatch(r"(\d+(?:\.\d+)?) *(m|min|h|d)?", text):
        return math.ceil(float(match[1]) * {"h": 60, "d": 1440}.get(match[2], 1))
    if match := re.fullmatch(r"(\d+)-(\d+)(?::(\d+))?(?::(\d+))?|()(\d+):(\d+):(\d+)", text):
        days, hours, minutes, seconds = (int(part or 0) for part in match.groups()[4 if match[1] is None else 0 :][:4])
        return days * 1440 + hours * 60 + minutes + math.ceil(seconds / 60)
    # SLURM reads 12:00 as minutes and seconds, and people write it for hours and minutes.
    raise ValueError("write minutes, H:MM:SS, D-HH:MM:SS, or a number with m, h or d")


def _memory(text: str) -> str:
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?) *([MGT])I?B?", text.strip().upper())):
        raise ValueError("write a number with its unit, as in 8G or 500M")
    return f"{math.ceil(float(match[1]) * 1024 ** 'MGT'.index(match[2]))}M"


def _lines(value: Any) -> Any:
    return value.splitlines() if isinstance(value, str) else value or []


def _directives(value: Any) -> Any:
    if not isinstance(value, dict):
        return value or {}
    words = {"true": True, "false": None}
    options = {normal_key(k).lstrip("_").replace("_", "-"): words.get(str(v).lower(), v) for k, v in value.items()}
    for key, option in options.items():
        if key in FIXED_DIRECTIVES or not re.fullmatch(r"[a-z][a-z0-9-]*", key) or not str(option).isprintable():
            raise ValueError(f"{key!r} cannot be set: {', '.join(FIXED_DIRECTIVES)} are fixed, and a value is one line")
    return options


Name = Annotated[Annotated[str, Field(pattern=r"^[^\s]+$")] | None, Nullable]


class Profile(Strict):
    partition: Name
    """Partition, or several joined by commas."""
    account: Name
    """Account to charge."""
    qos: Name
    """Quality of service."""
    gpus: Count
    """GPUs for each job."""
    cpus: PositiveCount
    """CPUs for each job."""
    memory: Annotated[Annotated[str, AfterValidator(_memory)] | None, Nullable]
    """Memory for each job."""
    time: Annotated[int, Field(ge=1), BeforeValidator(_minutes)]
    """Time limit for each stretch of a job."""
    throttle: Annotated[PositiveCount | None, Nullable]
    """Most jobs of the array running at once."""
    runs_per_job: PositiveCount
    """Runs that share one job."""
    stage_to: OptionalText
    """A node-local folder to copy the store to; variables are expanded on the node."""
    setup: Annotated[list[str], BeforeValidator(_lines)]
    """Shell lines that run before training."""
    directives: Annotated[dict[str, str | bool | None], BeforeValidator(_directives)]
    """Other sbatch options: a value, true for a bare flag, or null to drop one."""

    @property
    def warning_seconds(self) -> int:
        """How long before the limit the job is told to save. SLURM may send the signal a minute earlier still."""
        return min(max(self.time * 15, 20), 120)

    def sbatch_options(self, job_name: str) -> dict[str, Any]:
        """None marks an option to leave out of the script."""
        return {
            "job-name": job_name,
            "partition": self.partition,
            "account": self.account,
            "qos": self.qos,
            "gres": f"gpu:{self.gpus}" if self.gpus else None,
            "cpus-per-task": self.cpus,
            "mem": None if any(self.directives.get(f"mem-per-{unit}") for unit in ("cpu", "gpu")) else self.memory,
            "time": self.time,
            "requeue": True,
            "wckey": None,
        } | self.directives


def load_profile(name: str | None) -> Profile:
    """A bundled profile by name, or a file; either on top of the default one."""
    known = {path.stem: path for path in sorted(bundled("slurm").glob("*.yaml"))}
    name = name or "default"
    path = Path(name) if Path(name).is_file() else known.get(name)
    if not path:
        raise OfflineRLError(
            f"There is no cluster profile or file {name!r}.{did_you_mean(name, known)} "
            f"Pass {', '.join(known)} or the path of your own."
        )
    values = {normal_key(key): value for key, value in read_yaml(path).items()}
    for key in values.keys() - Profile.model_fields.keys():
        hint = did_you_mean(_SBATCH_NAMES.get(key, key), Profile.model_fields)
        raise OfflineRLError(f"{path} has the unknown key {key!r}.{hint} Other sbatch options go under `directives`.")
    return validated(Profile, read_yaml(known["default"]) | values, dict.fromkeys(values, f"in {path}"))
