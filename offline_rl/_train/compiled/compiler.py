"""Turning a recorded update into a shared library with AOTInductor, and keeping that under the home.

Inductor works in a worker process and a scratch folder. Only a finished library enters the cache.
"""

import contextlib
import functools
import hashlib
import io
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from filelock import Timeout
from torch import Tensor

from offline_rl._core.console import note_once
from offline_rl._core.files import sha256_of, write_atomically
from offline_rl._core.locks import file_lock, scratch_folder
from offline_rl._core.paths import home
from offline_rl._train.compiled import products
from offline_rl._train.compiled.recording import CannotCompile, Program
from offline_rl._train.workers import POLL_SECONDS, Worker
from offline_rl.nets.linear import cpu_capabilities

Compiled = Callable[[list[Tensor]], list[Tensor]]
OPTIONS = {
    "compile_threads": 1,
    "deterministic": True,
    "fallback_random": True,  # Torch's own functions then draw what they draw eagerly.
    "pattern_matcher": False,
    "size_asserts": False,
    "cpp.vec_isa_ok": True,
    "cpp.min_chunk_size": 2**14,
    "aot_inductor.compile_wrapper_opt_level": "O0",
    "aot_inductor.enable_line_tables": False,
    "aot_inductor.package": True,
    "aot_inductor.precompile_headers": False,
}
# Inductor can give one tensor two owners in a call. Running that code would crash the process.
_FREED_TWICE = re.compile(r"\((RAIIAtenTensorHandle\(\w+\)), \1")


def cache_folder() -> Path:
    """Loading a library runs it, so users who share a home do not share these."""
    return home() / "compiled" / f"user-{os.getuid()}"


def _cpp_compiler() -> str:
    """The one that Inductor takes."""
    return os.environ.get("CXX", "clang++" if sys.platform == "darwin" else "g++")


def why_no_compiler() -> str | None:
    """The cause and the fix."""
    program = _cpp_compiler()
    fix = "(install g++ 10 or later, or name another compiler in CXX)"
    if not shutil.which(program):
        return f"the C++ compiler {program} is not on PATH {fix}"
    trial = [program, "-std=c++20", "-fsyntax-only", "-x", "c++", "-"]
    if subprocess.run(trial, input=b"#include <omp.h>\n#include <span>\n", capture_output=True).returncode:
        return f"{program} lacks C++20 or OpenMP {fix}"
    return None


class Compiler:
    """Its worker stays until `close`, since an algorithm may have several kinds of update."""

    def __init__(self) -> None:
        self._held = contextlib.ExitStack()
        self._worker: Worker | None = None

    def load(self, program: Program, check_stop: Callable[[], None]) -> Compiled:
        """Jobs that need the same library wait for the first of them to compile it."""
        path = cache_folder() / f"{_key_of(program)}.pt2"
        if not _is_whole(path):
            reason = why_no_compiler()
            if reason:
                raise CannotCompile(reason)
            note_once("Compiling the update. Later runs of this size will find it in the cache.")
            cache_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
            with _locked(path.with_suffix(".lock"), check_stop):
                if not _is_whole(path):
                    write_atomically(path, self._compiled(program, check_stop))
        # Without this it would record CUDA events of its own, which a CUDA graph cannot capture.
        run_single_threaded = True
        runners: Any = torch._C._aoti
        return runners.AOTIModelPackageLoader(str(path), "model", run_single_threaded, 1, -1).run

    def _compiled(self, program: Program, check_stop: Callable[[], None]) -> bytes:
        if not self._worker:
            scratch = self._held.enter_context(scratch_folder(Path(tempfile.gettempdir()), "offline-rl-compiling-"))
            self._worker = Worker(dict.fromkeys(("TORCHINDUCTOR_CACHE_DIR", "TMPDIR"), str(scratch)))
            self._held.callback(self._worker.close)
        return self._worker.call(build, program, torch.get_num_threads(), check_stop=check_stop)

    def close(self) -> None:
        self._held.close()
        self._worker = None


def build(program: Program, threads: int) -> bytes:
    """Runs in the worker. Returns the library, in torch's archive."""
    from torch._inductor import aot_compile
    from torch._inductor.package import package_aoti

    torch._C._set_deterministic_algorithms(True)
    arguments = program.arguments
    examples = tuple(torch.zeros(shape, dtype=dtype, device=device) for _, shape, dtype, device in arguments)
    options = OPTIONS | {"cpp.threads": threads}
    if any(step.operation == str(products.product) for step in program.steps):
        options |= _options_with_product(threads)
    with torch.no_grad():
        files: Any = aot_compile(program.as_graph(), examples, options=options)
    if any(_FREED_TWICE.search(Path(name).read_text()) for name in files if name.endswith(".cpp")):
        raise CannotCompile("it writes several times by index into a view, which torch's compiler gets wrong")
    archive = io.BytesIO()
    package_aoti(archive, [name for name in files if not name.endswith(".cpp")])
    return archive.getvalue()


@functools.cache
def _options_with_product(threads: int) -> dict[str, Any]:
    folder = tempfile.mkdtemp()
    products.compile_product(_cpp_compiler(), threads, Path(folder, "products.o"))
    os.environ["LIBRARY_PATH"] = os.pathsep.join(filter(None, [folder, os.environ.get("LIBRARY_PATH")]))
    return {
        "aot_inductor.custom_ops_to_c_shims": {products.product: [products.DECLARATION]},
        "aot_inductor.custom_op_libs": [":products.o"],
    }


def _key_of(program: Program) -> str:
    """A library is for one kind of processor, and a cluster's nodes may have several."""
    device = program.arguments[0].device
    processor = {name: value for name, value in cpu_capabilities().items() if not name.startswith("num_")}
    hardware = sorted(processor.items()) or platform.node(), torch.backends.cpu.get_cpu_capability()
    gpu = device.type == "cuda" and torch.cuda.get_device_capability(device)
    sources = sha256_of(Path(__file__)), sha256_of(Path(products.__file__)), sha256_of(products.SOURCE)
    software = torch.__version__, torch.version.git_version, platform.libc_ver(), sources
    return hashlib.sha256(repr([program, torch.get_num_threads(), hardware, gpu, software]).encode()).hexdigest()[:32]


def _is_whole(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None
    except (FileNotFoundError, zipfile.BadZipFile):
        return False


def _locked(path: Path, check_stop: Callable[[], None]) -> contextlib.AbstractContextManager[Any]:
    lock = file_lock(path)
    while True:
        with contextlib.suppress(Timeout):
            return lock.acquire(timeout=POLL_SECONDS)
        check_stop()
