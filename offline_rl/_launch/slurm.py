"""Submitting a sweep to SLURM as one job array, through submitit."""

import contextlib
import os
import re
import secrets
import shlex
import subprocess
from collections.abc import Sequence
from pathlib import Path

import submitit

from offline_rl._core.console import warn
from offline_rl._core.errors import OfflineRLError
from offline_rl._core.files import write_atomically
from offline_rl._core.lists import grouped
from offline_rl._core.paths import home
from offline_rl._core.signals import stop_requests
from offline_rl._launch import scheduler
from offline_rl._launch.grid import RunSpec
from offline_rl._launch.job import run_job
from offline_rl._launch.local import warn_of_threads
from offline_rl._launch.plan import PlannedRun
from offline_rl._launch.prepare import prepared, require_importable
from offline_rl._launch.profile import Profile
from offline_rl._launch.status import JOBS_FOLDER, JobRecord
from offline_rl._settings import populations
from offline_rl._settings.registry import entry_of

# These say how to reach the cluster, unlike the variables that describe a job that we may be running in.
_CONNECTION_VARIABLES = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT")


def check_submission(specs: Sequence[RunSpec], folder: Path, profile: Profile) -> None:
    require_importable(specs)
    path = str(folder.resolve())
    if not path.isprintable() or "%" in path or "\\" in path:
        raise OfflineRLError(
            f"SLURM cannot write logs under {path!r}: it gives %, \\ and line breaks a meaning of its own. "
            "Choose another --out."
        )
    devices = {spec.settings.device for spec in specs}
    if not (profile.gpus or profile.directives) and any(device.startswith("cuda") for device in devices):
        raise OfflineRLError(
            "device=cuda, but the cluster profile asks for no GPU. Add `--cluster gpu`, or set `gpus`."
        )
    if profile.gpus and devices == {"cpu"}:
        warn("device=cpu, so the GPUs that the cluster profile asks for stay idle.")
    if "cpus-per-task" not in profile.directives:
        share = profile.cpus // min(profile.runs_per_job, len(specs))
        warn_of_threads(specs, share, "Raise `cpus` in the cluster profile.")


def submit(specs: Sequence[RunSpec], folder: Path, profile: Profile) -> tuple[list[PlannedRun], list[str]]:
    """Returns the plan as it stood, and the IDs of the new jobs."""
    check_submission(specs, folder, profile)
    if not scheduler.available():
        raise OfflineRLError(
            "There is no sbatch on this machine. Submit from a login node, or add --local to run here."
        )
    with prepared(specs, folder) as (plan, runs):
        if not runs:
            return plan, []
        array = JobArray(plan, folder, profile)
        task_of = {path: task for task, paths in enumerate(array.groups) for path in paths}
        # All is written before sbatch is called, so that the jobs run and are found even if this process is killed.
        for run in runs:
            array.record.save(run, task=task_of[run.path])
        with stop_requests():
            job_ids = array.send()
            with contextlib.suppress(OSError):  # The jobs are queued now, and each records its own ID too.
                for run in runs:
                    task = task_of[run.path]
                    array.record.save(run, task=task, job_id=job_ids[task])
    return plan, job_ids


def _job_groups(plan: Sequence[PlannedRun], profile: Profile) -> list[list[Path]]:
    """The runs of each job. A GPU does several runs nearly as fast as one, so runs that can be batched share it."""
    starting = {planned.path: planned.spec.settings for planned in plan if planned.to_start}
    finetuned = any(planned.spec.parent for planned in plan)
    size = profile.runs_per_job
    groups = []
    for alike in grouped(starting, lambda path: populations.shape_key(starting[path])):
        settings = starting[alike[0]]
        on_gpu = profile.gpus and settings.device != "cpu"
        can_batch = entry_of(settings).algorithm.batchable and not populations.why_alone(settings, finetuned)
        if on_gpu and can_batch and len(alike) >= size:  # A smaller population would leave room in its job.
            groups += populations.split(alike)
    batched = {path for group in groups for path in group}
    others = [path for path in starting if path not in batched]
    return groups + [others[start : start + size] for start in range(0, len(others), size)]


class JobArray(submitit.SlurmExecutor):
    """submitit's executor, with two abilities that its public methods lack.

    It shows its script without submitting it. And it writes each job's arguments before calling sbatch, not after, so
    that a submission that is killed in between leaves jobs that run.
    """

    def __init__(self, plan: Sequence[PlannedRun], sweep: Path, profile: Profile) -> None:
        super().__init__(sweep.resolve() / JOBS_FOLDER)
        name = f"offline-rl-{secrets.token_hex(4)}"
        self.profile = profile
        self.groups = _job_groups(plan, profile)
        self.options = profile.sbatch_options(name)
        self.stem = self.folder / name
        job_name = self.options["job-name"] or f"{name}.sh"
        self.record = JobRecord(name=job_name, cluster=self.options["clusters"], script=f"{name}.sh")

    @classmethod
    def affinity(cls) -> int:
        return 2  # A dry run works on a machine without SLURM.

    def script(self) -> str:
        # submitit looks for a job's arguments under its ID, which is unknown until sbatch has answered.
        written = f'{shlex.quote(str(self.stem))}_"$SLURM_ARRAY_TASK_ID".pkl'
        expected = f'{shlex.quote(str(self.folder))}/"$SLURM_ARRAY_JOB_ID"_"$SLURM_ARRAY_TASK_ID"_submitted.pkl'
        srun_arguments = ["--ntasks=1"]
        if self.options["cpus-per-task"]:  # Since SLURM 22.05, srun does not inherit it.
            srun_arguments.append(f"--cpus-per-task={self.options['cpus-per-task']}")
        self.parameters.update(
            map_count=len(self.groups),
            array_parallelism=self.profile.throttle or len(self.groups),
            signal_delay_s=self.profile.warning_seconds,
            stderr_to_stdout=True,
            setup=[f"cp {written} {expected}", *self.profile.setup],
            srun_args=srun_arguments,
            additional_parameters={key.replace("-", "_"): value for key, value in self.options.items()},
        )
        lines = self._make_submission_file_text(self._submitit_command_str, uid="").split("\n")
        dropped = {f"#SBATCH --{key}" for key, value in self.options.items() if value is None}
        return "\n".join(line for line in lines if line.partition("=")[0] not in dropped)

    def send(self) -> list[str]:
        """Returns the ID of each group's job."""
        script_path = Path(f"{self.stem}.sh")
        try:
            for task, group in enumerate(self.groups):
                paths = [str(path.absolute()) for path in group]
                call = submitit.helpers.DelayedSubmission(run_job, paths, str(home()), self.profile.stage_to)
                call.set_timeout(self.profile.time, self.max_num_timeout)
                call.dump(f"{self.stem}_{task}.pkl")
            write_atomically(script_path, self.script())
            array_id = self._sbatch(script_path)
        except Exception:
            for path in self.folder.glob(f"{self.stem.name}*"):
                path.unlink()
            raise
        return [f"{array_id}_{task}" for task in range(len(self.groups))]

    def _sbatch(self, script_path: Path) -> str:
        defaults = [f"SBATCH_{key.upper()}" for key in ("account", "partition", "qos") if not self.options[key]]
        kept = {name: os.environ[name] for name in (*_CONNECTION_VARIABLES, *defaults) if name in os.environ}
        with submitit.helpers.clean_env(extra_names=["CUDA_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL"]):
            environment = os.environ | kept
        result = subprocess.run(["sbatch", "--parsable", script_path], capture_output=True, text=True, env=environment)
        # A site's wrapper may print more, or drop --parsable.
        answer = re.search(r"(?:^|job )(\d+)(?:;| on cluster|$)", result.stdout, re.MULTILINE)
        if not answer:
            message = "; ".join((result.stderr or result.stdout).splitlines())
            raise OfflineRLError(
                f"SLURM refused the job: {message}. Change the cluster profile (--dry-run shows the script), and "
                "submit again."
            )
        return answer[1]
