import json
import os
from pathlib import Path

import pytest
import torch

from offline_rl import _doctor
from offline_rl._train.device import Build, Gpu, mismatch, visible_gpus, why_gpu_is_unusable
from tests.support.commands import run

CUDA_13 = Build("2.13.0+cu130", "13.0", ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "compute_120"])
CUDA_12 = Build("2.13.0+cu126", "12.6", ["sm_50", "sm_60", "sm_70", "sm_75", "sm_80", "sm_86", "sm_90"])
CPU = Build("2.13.0+cpu", None, [])


@pytest.fixture
def program(monkeypatch):
    """Puts a shell script first on PATH."""
    monkeypatch.setenv("PATH", f"{Path.cwd()}{os.pathsep}{os.environ['PATH']}")

    def write(name, text):
        Path(name).write_text(f"#!/bin/sh\n{text}\n")
        Path(name).chmod(0o755)

    return write


@pytest.mark.parametrize(
    ("build", "gpu", "words"),
    [
        (CUDA_13, Gpu("V100", (7, 0), 580), ["no kernels for the V100", "cu126"]),
        (CUDA_13, Gpu("P100", (6, 0), 535), ["no kernels for the P100", "cu126"]),
        (CUDA_13, Gpu("A100", (8, 0), 550), ["driver 580 or later, and this machine has 550", "cu126"]),
        (CUDA_13, Gpu("A100", (8, 0), 510), ["Ask for NVIDIA driver 580"]),
        (CUDA_13, Gpu("B200", (10, 0), 570), ["Ask for NVIDIA driver 580"]),
        (CUDA_12, Gpu("B200", (10, 0), 580), ["no kernels for the B200", "cu130"]),
        (CUDA_12, Gpu("K80", (3, 7), 470), ["No current torch"]),
        (CPU, Gpu("H100", (9, 0), 580), ["is a CPU build", "cu130"]),
        (CUDA_13, Gpu("L40", (8, 9), 580), []),
        (CUDA_12, Gpu("V100", (7, 0), 535), []),
    ],
)
def test_build_that_cannot_use_a_gpu_is_told_the_one_that_can(build, gpu, words):
    fault = mismatch(build, gpu)
    assert all(word in fault for word in words) if words else fault is None


@pytest.mark.skipif(torch.cuda.is_available(), reason="stands in for a GPU that torch cannot use")
def test_gpus_that_only_the_driver_sees_are_reported_unless_hidden(program, monkeypatch):
    program(
        "nvidia-smi", "echo '0, GPU-aa, Tesla V100, 7.0, 535.104.05'; echo '1, GPU-bb, NVIDIA L40, 8.9, 535.104.05'"
    )
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert "CUDA 12.6 build" in why_gpu_is_unusable()
    assert [finding.status for finding in _doctor._torch()] == ["ok", "problem"]
    for chosen in ("1", "GPU-bb"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", chosen)
        assert visible_gpus() == [Gpu("NVIDIA L40", (8, 9), 535)]
    for hidden in ("", "-1"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", hidden)
        assert why_gpu_is_unusable() is None


def test_working_machine_has_no_problem(cluster, wandb_server):
    found = {finding["check"]: finding for finding in run("doctor", "--json", fresh=True).json()}
    for check in ("torch", "mujoco", "robotics", "minigrid", "slurm", "wandb", "home", "locks"):
        assert found[check]["status"] == "ok", found[check]
    assert "low*, high" in found["slurm"]["message"]
    assert not Path(os.environ["OFFLINE_RL_HOME"]).exists()


@pytest.mark.slow
def test_each_problem_is_named_with_its_fix(program, monkeypatch):
    for name in ("sbatch", "srun", "squeue", "sinfo"):
        program(name, "echo 'Unable to contact slurm controller' >&2; exit 1")
    Path("file").touch()
    Path("lab.py").write_text("import absent_driver")
    variables = {"HOME": Path("file/home").absolute(), "ALLOW_CODE": "lab"}
    for name, value in variables.items():
        monkeypatch.setenv(f"OFFLINE_RL_{name}", str(value))
    monkeypatch.setenv("MUJOCO_GL", "disable")
    monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
    result = run("doctor", "--json", fresh=True)
    problems = {one["check"]: one["message"] for one in json.loads(result.out) if one["status"] == "problem"}
    assert result.code == 1
    assert "Traceback" not in result.err
    assert "OFFLINE_RL_HOME" in problems["home"]
    assert "absent_driver" in problems["allowed code"]
    assert "leave MUJOCO_GL unset" in problems["rendering"]
    assert "Unable to contact slurm controller" in problems["slurm"]
    assert "offline-rl sync" in problems["wandb"]


@pytest.mark.parametrize(("limits", "status"), [((1e18, 0), "note"), ((1e18, 1e18), "problem"), ((0, 0), "ok")])
def test_free_space_is_judged(monkeypatch, limits, status):
    monkeypatch.setattr(_doctor, "LITTLE_SPACE", limits[0])
    monkeypatch.setattr(_doctor, "NO_SPACE", limits[1])
    assert {finding.check: finding.status for finding in _doctor._home()}["space"] == status
