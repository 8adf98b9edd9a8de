"""Cluster profiles: what each job asks SLURM for."""

import math
import os
import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

from offline_rl._core.errors import OfflineRLError, did_you_mean
from offline_rl._core.paths import bundled
from offline_rl._core.values import Count, Nullable, OptionalText, PositiveCount, Strict, validated
from offline_rl._core.yaml_files import normal_key, read_yaml

# With these changed, a job's files or its ID could not be found.
FIXED_DIRECTIVES = ("array", "output", "error", "quiet", "test-only", "wrap")
_SBATCH_NAMES = {"mem": "memory", "cpus_per_task": "cpus", "gres": "gpus", "timeout_min": "time"}
_MINUTES_IN = {"": 1, "m": 1, "min": 1, "h": 60, "d": 1440}


def _minutes(value: Any) -> int:
    text = str(value).strip().lower()
    with_unit = re.fullmatch(r"(\d+(?:\.\d+)?) *(|m|min|h|d)", text)
    if with_unit:
        return math.ceil(float(with_unit[1]) * _MINUTES_IN[with_unit[2]])
    # 12:00 is refused: SLURM reads it as minutes and seconds, and people write it for hours and minutes.
    clock = re.fullmatch(r"(\d+)-(\d+)(?::(\d+))?(?::(\d+))?", text) or re.fullmatch(r"(\d+):(\d+):(\d+)", text)
    if not clock:
        raise ValueError("write minutes, H:MM:SS, D-HH:MM:SS, or a number with m, h or d")
    *_, days, hours, minutes, seconds = [0, *map(int, clock.groups(default="0"))]
    return days * 1440 + hours * 60 + minutes + math.ceil(seconds / 60)


def _memory(text: str) -> str:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *([MGT])I?B?", text.strip().upper())
    if not match:
        raise ValueError("write a number with its unit, as in 8G or 500M")
    megabytes = float(match[1]) * 1024 ** "MGT".index(match[2])
    return f"{math.ceil(megabytes)}M"


def _lines(value: Any) -> Any:
    return value.splitlines() if isinstance(value, str) else value or []


def _directives(written: Any) -> Any:
    if not isinstance(written, dict):
        return written or {}
    options = {}
    for name, value in written.items():
        key = normal_key(name).lstrip("_").replace("_", "-")
        if key in FIXED_DIRECTIVES or not re.fullmatch(r"[a-z][a-z0-9-]*", key) or not str(value).isprintable():
            raise ValueError(f"{key!r} cannot be set: {', '.join(FIXED_DIRECTIVES)} are fixed, and a value is one line")
        if key in ("cluster", "clusters"):  # sbatch takes either.
            key = "clusters"
            if value is not None and not _is_one_cluster(str(value)):
                raise ValueError("`clusters` must name one cluster, so that the jobs can be found again")
        options[key] = {"true": True, "false": None}.get(str(value).lower(), value)
    return options


def _is_one_cluster(text: str) -> bool:
    return bool(re.fullmatch(r"[\w.-]+", text)) and text.lower() not in ("all", "true")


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
        default_cluster = os.environ.get("SBATCH_CLUSTERS") or os.environ.get("SLURM_CLUSTERS", "")
        has_other_memory = self.directives.get("mem-per-cpu") or self.directives.get("mem-per-gpu")
        return {
            "job-name": job_name,
            "clusters": default_cluster if _is_one_cluster(default_cluster) else None,
            "partition": self.partition,
            "account": self.account,
            "qos": self.qos,
            "gres": f"gpu:{self.gpus}" if self.gpus else None,
            "cpus-per-task": self.cpus,
            "mem": None if has_other_memory else self.memory,
            "time": self.time,
            "requeue": True,
            "wckey": None,
        } | self.directives


def load_profile(given: str | os.PathLike[str] | None) -> Profile:
    """A bundled profile by name, or a file; either on top of the default one."""
    known = {path.stem: path for path in sorted(bundled("slurm").glob("*.yaml"))}
    name = os.fspath(given or "default")
    path = Path(name) if given and Path(name).is_file() else known.get(name)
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
