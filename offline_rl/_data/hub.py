"""Downloads from Minari's Hugging Face repositories: pinned to one commit, resumable and checked."""

import collections
import functools
import hashlib
import logging
import shutil
import time
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple, TypeVar

from huggingface_hub import HfApi, constants, hf_hub_url
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, OfflineModeIsEnabled
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status, httpx

from offline_rl._config.dataset_ids import EMBEDDED_ID
from offline_rl._config.errors import OfflineRLError, first_line
from offline_rl._config.files import sha256_of
from offline_rl._config.messages import Report, note, progress
from offline_rl._config.paths import minari_home
from offline_rl._data.catalogue import nearest, official_ids

OWNER = "farama-minari"
CONTACT_SECONDS = 4
STALL_SECONDS = 30
ATTEMPTS = 5
LONGEST_WAIT_SECONDS = 60

# The last three come from a server that answers, but is not a hub.
_NO_HUB = (httpx.HTTPError, httpx.InvalidURL, OfflineModeIsEnabled, ValueError, TypeError, KeyError)

Result = TypeVar("Result")


class _File(NamedTuple):
    url: str
    name: str  # Below the dataset's folder.
    size: int
    checksum: str  # SHA-256 for a large file; git's object ID for a small one.

    def matches(self, path: Path) -> bool:
        if not path.is_file() or path.stat().st_size != self.size:
            return False
        if len(self.checksum) == 64:
            return sha256_of(path) == self.checksum
        return hashlib.sha1(b"blob %d\0" % self.size + path.read_bytes()).hexdigest() == self.checksum


def download(dataset_id: str, folder: Path) -> dict[str, Any]:
    """Fill `folder` with the dataset's verified files, and say where they came from."""
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    try:
        revision, files = _list_files(dataset_id)
        total = sum(file.size for file in files)
        note(f"Downloading {dataset_id} ({total / 1e6:,.1f} MB) from {constants.ENDPOINT}")
        _drop_strays(folder, files)
        with progress("downloading", total, "bytes") as report:
            before = 0
            for file in files:
                _download_file(dataset_id, file, folder, functools.partial(_report_after, report, before))
                before += file.size
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise OfflineRLError(
            f"Downloading {dataset_id} from {constants.ENDPOINT} failed: {_reason(error)}. "
            "Run the command again later; it goes on from where it stopped."
        ) from None
    hashes = {file.name: sha256_of(folder / file.name) if len(file.checksum) != 64 else file.checksum for file in files}
    return {"kind": "hub", "repository": _repository(dataset_id), "revision": revision, "files": hashes}


def list_remote(prefix: str) -> list[dict[str, Any]]:
    """The hub's datasets whose IDs start so, with their download sizes."""
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    sizes: collections.Counter[str] = collections.Counter()
    try:
        _revision(f"{OWNER}/mujoco")  # The only call with a time limit, so it goes first.
        for repository in _retrying(lambda: [found.id for found in HfApi().list_datasets(author=OWNER)]):
            group = repository.partition("/")[2]
            if group.startswith(prefix) or prefix.startswith(f"{group}/"):
                for entry in _tree(repository, "main", ""):
                    dataset_id, is_data, _ = f"{group}/{entry.path}".partition("/data/")
                    if is_data and dataset_id.startswith(prefix):
                        sizes[dataset_id] += entry.size
    except _NO_HUB as error:
        raise OfflineRLError(
            f"The hub at {constants.ENDPOINT} cannot be reached: {_reason(error)}. Check the network and HF_ENDPOINT."
        ) from None
    return [{"dataset_id": dataset_id, "where": "hub", "bytes": size} for dataset_id, size in sorted(sizes.items())]


def _report_after(report: Report, before: int, done: int) -> None:
    report(before + done)


def _repository(dataset_id: str) -> str:
    return f"{OWNER}/{dataset_id.partition('/')[0]}"


def _revision(repository: str) -> str | None:
    """The repository's newest commit; None if the hub has no such repository."""
    try:
        # A hub that cannot be reached is not tried again: the user should hear of it in seconds.
        return _retrying(lambda: HfApi().dataset_info(repository, timeout=CONTACT_SECONDS).sha, reconnect=False)
    except HFValidationError:
        return None
    except HfHubHTTPError as error:
        if error.response.status_code in (401, 404):  # Without a token, the hub answers 401 for a missing repository.
            return None
        raise


def _list_files(dataset_id: str) -> tuple[str, list[_File]]:
    repository, path = _repository(dataset_id), PurePosixPath(dataset_id.partition("/")[2])
    try:
        revision = _revision(repository)
    except _NO_HUB as error:
        raise OfflineRLError(
            f"{dataset_id} is not on this machine, and the hub at {constants.ENDPOINT} cannot be reached: "
            f"{_reason(error)}. Check the network and HF_ENDPOINT, copy the dataset into {minari_home()}, "
            f"or use the embedded dataset, {EMBEDDED_ID}.{'' if dataset_id in official_ids() else nearest(dataset_id)}"
        ) from None
    entries = _tree(repository, revision, str(path / "data")) if revision else []
    files = []
    for entry in entries:
        where = PurePosixPath(entry.path)
        if not where.is_relative_to(path / "data") or ".." in where.parts:
            raise OfflineRLError(f"The hub lists {entry.path!r}, which is outside {dataset_id}. Check HF_ENDPOINT.")
        url = hf_hub_url(repository, entry.path, repo_type="dataset", revision=revision)
        checksum = entry.lfs.sha256 if entry.lfs else entry.blob_id
        files.append(_File(url, str(where.relative_to(path)), entry.size, checksum))
    if not revision or not files:
        known = _index(repository, revision) if revision else []
        if dataset_id in known:
            raise OfflineRLError(f"The hub lists {dataset_id} but has no files for it. Tell its publisher.")
        raise OfflineRLError(
            f"There is no dataset {dataset_id} in the store, in {minari_home()} or on the hub."
            f"{nearest(dataset_id, known) or ' Check the ID.'}"
        )
    return revision, files


def _tree(repository: str, revision: str, path: str) -> list[RepoFile]:
    def entries() -> list[Any]:
        return list(HfApi().list_repo_tree(repository, path, recursive=True, revision=revision, repo_type="dataset"))

    try:
        return [entry for entry in _retrying(entries) if isinstance(entry, RepoFile)]
    except HfHubHTTPError as error:
        if error.response.status_code == 404:
            return []
        raise


def _index(repository: str, revision: str) -> list[str]:
    """The IDs that a repository says it holds."""
    url = hf_hub_url(repository, "namespace_metadata.json", repo_type="dataset", revision=revision)
    try:
        listed = get_session().get(url, headers=build_hf_headers(), timeout=STALL_SECONDS).json()["datasets"]
        return [dataset_id for dataset_id in listed if isinstance(dataset_id, str)]
    except (ValueError, KeyError, TypeError):
        return []


def _partial(folder: Path, file: _File) -> Path:
    # Named by content, so that bytes from another revision are never continued.
    return folder / f"{hashlib.sha256(file.checksum.encode()).hexdigest()}.partial"


def _drop_strays(folder: Path, files: list[_File]) -> None:
    wanted = {folder / file.name for file in files} | {_partial(folder, file) for file in files}
    for path in list(folder.rglob("*")):
        if path.is_file() and path not in wanted:
            path.unlink()


def _download_file(dataset_id: str, file: _File, folder: Path, report: Report) -> None:
    target, partial = folder / file.name, _partial(folder, file)
    if file.matches(target):
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    for _ in range(2):
        partial.touch()
        _retrying(lambda: _continue(file, partial, report), advanced=lambda: partial.stat().st_size)
        if file.matches(partial):
            partial.replace(target)
            return
        partial.unlink()
    shutil.rmtree(folder)
    raise OfflineRLError(
        f"{file.name} of {dataset_id} does not match the hub's checksum, in two downloads. Nothing was stored. "
        "Try again later, or without any proxy or mirror."
    )


def _continue(file: _File, partial: Path, report: Report) -> None:
    done = partial.stat().st_size
    if done >= file.size:
        return
    headers = build_hf_headers() | {"Accept-Encoding": "identity"} | ({"Range": f"bytes={done}-"} if done else {})
    with get_session().stream("GET", file.url, headers=headers, timeout=STALL_SECONDS) as response:
        hf_raise_for_status(response)
        with partial.open("ab" if response.status_code == 206 else "wb") as output:
            for chunk in response.iter_bytes():
                output.write(chunk)
                report(output.tell())
                if output.tell() > file.size:
                    return
            if output.tell() < file.size:
                raise httpx.ReadError("the connection closed early")


def _retrying(action: Callable[[], Result], reconnect: bool = True, advanced: Callable[[], int] = int) -> Result:
    """Retry rate limits, server errors and broken connections. An attempt that got further resets the count."""
    failures, furthest = 0, advanced()
    while True:
        try:
            return action()
        except (HfHubHTTPError, httpx.TransportError) as error:
            failures = 1 if advanced() > furthest else failures + 1
            furthest = max(furthest, advanced())
            wait = 0.25 * 2 ** (failures - 1)
            if isinstance(error, HfHubHTTPError):
                passing = error.response.status_code in (408, 429) or error.response.status_code >= 500
                if (asked := error.response.headers.get("Retry-After", "")).isdecimal():
                    wait = min(int(asked), LONGEST_WAIT_SECONDS)
            else:
                passing = reconnect
            if not passing or failures == ATTEMPTS:
                raise
            note(f"Hub: {_reason(error)}; trying again in {wait:g} s.")
            time.sleep(wait)


def _reason(error: Exception) -> str:
    if isinstance(error, HfHubHTTPError):
        return f"it answered {error.response.status_code} {error.response.reason_phrase}"
    return "HF_HUB_OFFLINE is set" if isinstance(error, OfflineModeIsEnabled) else first_line(error)
