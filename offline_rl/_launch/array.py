"""Submitting one job array through submitit."""

import contextlib
import io
import os
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

import submitit
from submitit.core import utils

from offline_rl._core.errors import OfflineRLError
from offline_rl._core.files import write_atomically
from offline_rl._core.paths import home
from offline_rl._launch.job import run_job
from offline_rl._launch.profile import Profile
from offline_rl._launch.tickets import JOBS_FOLDER

# How to reach the cluster, as opposed to facts about a job that we may be running in.
_CONNECTION_VARIABLES = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT")


class JobArray(submitit.SlurmExecutor):
    """submitit's executor, able to leave out any directive and to show its script on a machine without SLURM."""

    def __init__(self, sweep: Path, profile: Profile, name: str, size: int) -> None:
        folder = sweep.resolve() / JOBS_FOLDER
        if not str(folder).isprintable() or {"%", "\\"} & set(str(folder)):
            raise OfflineRLError(
                f"SLURM cannot write logs under {str(sweep.resolve())!r}: it gives %, \\ and line breaks a meaning of "
                "its own. Choose another --out."
            )
        super().__init__(folder)
        self.profile, self.options = profile, profile.sbatch_options(name)
        self.script_path = folder / f"{name}.sh"
        cpus = self.options["cpus-per-task"]
        # submitit looks for a job's arguments under its ID, which is unknown until sbatch has answered.
        task, array = '"$SLURM_ARRAY_TASK_ID"', '"$SLURM_ARRAY_JOB_ID"'
        own = f"{shlex.quote(str(folder / name))}_{task}.pkl"
        take_arguments = f"cp {own} {shlex.quote(str(folder))}/{array}_{task}_submitted.pkl"
        self.parameters.update(
            map_count=size,
            array_parallelism=profile.throttle or size,
            signal_delay_s=profile.warning_seconds,
            stderr_to_stdout=True,
            setup=[take_arguments, *profile.setup],
            # Since SLURM 22.05, srun does not inherit the job's CPU count.
            srun_args=["--ntasks=1", *([f"--cpus-per-task={cpus}"] if cpus else [])],
            additional_parameters={key.replace("-", "_"): value for key, value in self.options.items()},
        )

    @classmethod
    def affinity(cls) -> int:
        return 2

    @property
    def job_name(self) -> str:
        return self.options["job-name"] or "sbatch"

    def script(self) -> str:
        return self._make_submission_file_text(self._submitit_command_str, "")

    def submit_runs(self, groups: Sequence[Sequence[Path]]) -> list[str]:
        """One job for each group of runs. Returns their IDs."""
        for index, group in enumerate(groups):
            paths = [str(path.absolute()) for path in group]
            call = utils.DelayedSubmission(run_job, paths, str(home()), self.profile.stage_to)
            call.set_timeout(self.profile.time, self.max_num_timeout)
            call.dump(self.script_path.with_name(f"{self.script_path.stem}_{index}.pkl"))
        write_atomically(self.script_path, self.script())
        try:
            # submitit prints sbatch's message as well as raising it.
            with self._clean_environment(), contextlib.redirect_stderr(io.StringIO()):
                answer = utils.CommandFunction(["sbatch", str(self.script_path)], verbose=False)()
        except utils.FailedJobError as error:
            raise OfflineRLError(
                f"SLURM refused the job: {'; '.join(str(error).splitlines())}. Change the cluster profile "
                "(--dry-run shows the script), and submit again."
            ) from None
        array_id = self._get_job_id_from_submission_command(answer)
        return [f"{array_id}_{index}" for index in range(len(groups))]

    def _make_submission_file_text(self, command: str, uid: str) -> str:
        dropped = {f"#SBATCH --{key}" for key, value in self.options.items() if value is None}
        lines = super()._make_submission_file_text(command, uid).split("\n")
        return "\n".join(line for line in lines if line.partition("=")[0] not in dropped)

    @contextlib.contextmanager
    def _clean_environment(self) -> Iterator[None]:
        defaults = [f"SBATCH_{key.upper()}" for key in ("account", "partition", "qos") if not self.options[key]]
        kept = {name: os.environ[name] for name in (*_CONNECTION_VARIABLES, *defaults) if name in os.environ}
        with submitit.helpers.clean_env(extra_names=["CUDA_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL"]):
            os.environ.update(kept)
            yield
