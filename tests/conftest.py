"""Every test runs in an empty home, with every service pointed at loopback."""

import contextlib
import os
import shutil
import signal

import pytest
import submitit  # noqa: F401  Its import closes logging handlers, so it must come before rliable hands one our stderr.
from hypothesis import HealthCheck, settings

from offline_rl._core.process import collect_garbage_less

NOWHERE = "http://127.0.0.1:9"

INHERITED = ("WANDB_", "HF_", "MINARI_", "OFFLINE_RL_", "XDG_", "SLURM_", "SBATCH_")
for name in [name for name in os.environ if name.startswith(INHERITED)]:
    del os.environ[name]
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Or every process that a test starts would compile the package again.
os.environ.update(
    HF_ENDPOINT=NOWHERE,
    WANDB_BASE_URL=NOWHERE,
    WANDB_X_STATS_COREWEAVE_METADATA_BASE_URL=NOWHERE,
    WANDB_X_DISABLE_STATS="true",
    WANDB_ERROR_REPORTING="false",
    NO_PROXY="127.0.0.1,localhost",
    OMP_NUM_THREADS="1",
    OPENBLAS_NUM_THREADS="1",
)
# A shell starts a background job with Ctrl-C ignored, which every process that a test starts would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)
# Waiting for a disk to sync takes a tenth of the time, so the tests' files go to memory where it has room.
with contextlib.suppress(OSError, AttributeError):
    memory = os.statvfs("/dev/shm")
    if memory.f_bavail * memory.f_frsize > 6 * 2**30 and not memory.f_flag & (os.ST_NOEXEC | os.ST_RDONLY):
        os.environ.setdefault("PYTEST_DEBUG_TEMPROOT", "/dev/shm")
collect_garbage_less()

settings.register_profile(
    "quick", max_examples=30, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")
pytest.register_assert_rewrite("tests.support")


def pytest_xdist_auto_num_workers():
    """One more than the cores, since tests of SLURM, W&B and the hub mostly wait."""
    return len(os.sched_getaffinity(0)) + 1 if hasattr(os, "sched_getaffinity") else None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        for fixture, marker in (("cluster", "slurm"), ("browser", "browser")):
            if fixture in item.fixturenames:
                item.add_marker(marker)


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    for name, folder in (("HOME", "user"), ("OFFLINE_RL_HOME", "home"), ("MINARI_DATASETS_PATH", "minari")):
        monkeypatch.setenv(name, str(tmp_path / folder))
    (tmp_path / "user").mkdir()
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")


@pytest.fixture(scope="session")
def embedded_store(tmp_path_factory):
    from offline_rl._schema.dataset_ids import EMBEDDED_ID
    from offline_rl._sources.fetch import fetch
    from offline_rl._store.store import store_path

    with pytest.MonkeyPatch.context() as patch:
        for name in ("HOME", "OFFLINE_RL_HOME", "MINARI_DATASETS_PATH"):
            patch.setenv(name, str(tmp_path_factory.mktemp("embedded")))
        fetch(EMBEDDED_ID)
        return store_path(EMBEDDED_ID)


@pytest.fixture
def cli(capfd, monkeypatch, embedded_store):
    """The command line, in this process."""
    from tests.support.commands import InProcess

    return InProcess(capfd, monkeypatch, embedded_store)


@pytest.fixture
def short_fits(monkeypatch):
    """For tests of off-policy evaluation that do not look at its accuracy."""
    monkeypatch.setattr("offline_rl._ope.estimator.usual_steps", lambda _: 16)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A loopback hub. The hub's address is read at import, so only a new process sees it."""
    from tests.support.hub import Hub

    with Hub(tmp_path / "hub") as server:
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        yield server


@pytest.fixture
def wandb_server(monkeypatch):
    from tests.support.wandb_server import WandbServer

    with WandbServer() as server:
        monkeypatch.setenv("WANDB_BASE_URL", server.url)
        monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
        yield server


def require(available, what):
    """CI sets the variable, so that a missing program fails there instead of skipping."""
    if not available:
        (pytest.fail if os.environ.get("REQUIRE_ALL_TESTS") else pytest.skip)(f"needs {what}")


@pytest.fixture
def cluster(monkeypatch):
    """A real one-node SLURM of this test's own."""
    from tests.support.slurm import Cluster, obstacle

    require(not obstacle(), obstacle())
    with Cluster() as running:
        monkeypatch.setenv("SLURM_CONF", str(running.conf))
        yield running


@pytest.fixture
def browser():
    """A page in real Chromium, with the network off."""
    from playwright.sync_api import sync_playwright

    program = shutil.which("chromium") or shutil.which("chromium-browser")
    require(program, "Chromium (Debian: chromium)")
    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(executable_path=program, args=["--host-resolver-rules=MAP * ~NOTFOUND"])
        yield chromium.new_context(offline=True).new_page()
        chromium.close()
