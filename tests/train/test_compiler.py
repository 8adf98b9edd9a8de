"""The compiled engine with the real compiler."""

import contextlib
import ctypes
import signal
import subprocess
from pathlib import Path

import pytest
import torch

from offline_rl._runs.run import Run
from offline_rl._settings.engines import engine_for
from offline_rl._settings.resolve import resolve
from offline_rl._store.store import Store
from offline_rl._train.compiled import compiler, products
from offline_rl._train.compiled.recording import record
from tests.conftest import require
from tests.support.commands import TINY, ended, started, wait_until
from tests.support.runs import outcome, rows_in

COMPILING = "Compiling the update"
FELL_BACK = "The update cannot be compiled"


@pytest.fixture
def cpp_compiler():
    require(not compiler.why_no_compiler(), "a C++ compiler (Debian: g++)")


def metrics_of(folder):
    return Run.open(Path(folder)).metrics.read()


@pytest.mark.slow
def test_jobs_compile_once_train_as_eagerly_and_resume_bit_for_bit_after_a_kill(cli, cpp_compiler):
    command = ["train", "cql", *TINY, "--preset", "published", "log_every=10", "checkpoint_every=70", "critic_layers=1"]
    command += ["actor_layers=1", "critic_layer_norm=true"]
    cli(*command, "engine=eager", "steps=20", "--out", "eager").ok()
    command += ["engine=compiled", "steps=1000"]
    with started(*command, "--out", "whole") as first, started(*command, "seed=1", "--out", "other") as second:
        assert FELL_BACK not in ended(first).ok().err + ended(second).ok().err
    (library,) = compiler.cache_folder().glob("*.pt2")
    assert metrics_of("whole")[0] == pytest.approx(metrics_of("eager")[0], rel=1e-3, abs=1e-5)

    with started(*command, "--out", "killed") as process:
        wait_until(lambda: rows_in(Path("killed")) > 15)
        process.kill()
        assert COMPILING not in ended(process).err
    assert "Resuming at update" in cli("resume", "killed").ok().err
    assert outcome(Path("killed")) == outcome(Path("whole"))

    library.write_bytes(library.read_bytes()[:-5000])
    with started(*command, "--out", "stopped") as process:
        log = Path("stopped/train.log")
        wait_until(lambda: log.exists() and COMPILING in log.read_text())
        process.send_signal(signal.SIGTERM)
        assert ended(process).code == 143


@pytest.mark.slow
def test_rows_are_written_by_index_several_times_in_an_update(cpp_compiler):
    table = torch.zeros(1000, 3)
    written = torch.zeros((), dtype=torch.int64)
    rows = torch.ones(2, 3)

    def update():
        for _ in range(3):
            table[written + torch.arange(2)] = rows * written
            written.add_(2)
        return table[written - torch.arange(1, 3)].sum()

    program, arguments = record(update, [rows])
    with contextlib.closing(compiler.Compiler()) as builder:
        compiled = builder.load(program, check_stop=lambda: None)
    assert compiled([rows, *arguments])[0].item() == 60
    assert table[:13, 0].tolist() == [0, 0, 2, 2, 4, 4, 6, 6, 8, 8, 10, 10, 0]


@pytest.mark.slow
@pytest.mark.parametrize("threads", [1, 3])
def test_product_equals_torchs_for_any_sizes_and_strides(threads, cpp_compiler, tmp_path):
    products.compile_product("g++", threads, tmp_path / "products.o")
    torchs = Path(torch.__file__).parent / "lib" / "libtorch_cpu.so"
    subprocess.run(["g++", "-shared", "-fopenmp", "products.o", torchs, "-o", "products.so"], cwd=tmp_path, check=True)
    product = ctypes.CDLL(str(tmp_path / "products.so")).aoti_torch_cpu_product
    address_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    capsule_of = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)(("PyCapsule_New", ctypes.pythonapi))
    generator = torch.Generator().manual_seed(0)

    def draw(most):
        return int(torch.randint(1, most + 1, (), generator=generator))

    def factor(members, rows, columns):
        """Small whole numbers, whose sums are exact in any order."""
        values = torch.randint(-9, 10, (members, rows, 2 * columns), generator=generator).float()
        left_half = values[..., :columns]
        layouts = [left_half.contiguous(), left_half, values[..., 1::2], left_half.mT.contiguous().mT]
        return [*layouts, left_half[:1].expand(members, -1, -1)][draw(5) - 1]

    for _ in range(300):
        members, rows, depth, columns = draw(3), draw(30), draw(300), draw(150)
        factors = factor(members, rows, depth), factor(members, depth, columns)
        capsules = torch._C._aoti.unsafe_alloc_void_ptrs_from_tensors(factors)
        result = ctypes.c_void_p()
        assert product(*(ctypes.c_void_p(address_of(one, None)) for one in capsules), ctypes.byref(result)) == 0
        assert torch._C._aoti.alloc_tensor_by_stealing_from_void_ptr(capsule_of(result, None, None)).equal(
            torch.bmm(*factors)
        )


@pytest.mark.parametrize(("program", "cause"), [("no-such-compiler", "is not on PATH"), ("false", "lacks C++20")])
def test_without_a_compiler_a_run_says_so_once_and_trains_eagerly(cli, monkeypatch, program, cause):
    monkeypatch.setenv("CXX", program)
    command = ["train", "bc", *TINY, "steps=5"]
    assert cli(*command, "engine=compiled", "--out", "asked").ok().err.count(cause) == 1
    cli(*command, "--out", "eager").ok()
    assert metrics_of("asked") == metrics_of("eager")
    assert Run.open(Path("asked")).attempts.read()[-1]["engine"] == "eager"
    assert cause in compiler.why_no_compiler()


@pytest.mark.parametrize(
    ("algorithm", "values", "expected"),
    [
        ("iql", {}, "compiled"),
        ("iql", {"steps": 4000}, "eager"),
        ("iql", {"steps": 1, "engine": "compiled"}, "compiled"),
        ("iql", {"engine": "eager"}, "eager"),
        ("iql", {"hidden_width": 16, "batch_size": 16}, "eager"),
        ("iql", {"steps": 20_000}, "compiled"),
        ("bc", {"steps": 20_000}, "eager"),
        ("td3bc", {"steps": 20_000}, "eager"),
        ("dreamer", {"steps": 10**6}, "eager"),
    ],
)
def test_auto_chooses_by_size_and_length(algorithm, values, expected, embedded_store):
    assert engine_for(resolve(algorithm, values), Store.open(embedded_store).manifest) == expected
