"""Downloads from Minari's Hugging Face repositories: pinned to one commit, resumable and checked."""

import collections
import functools
import hashlib
import shutil
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple
from urllib.parse import quote

from huggingface_hub import constants, hf_hub_url
from huggingface_hub.errors import HfHubHTTPError, HFValidationError
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import hf_raise_for_status, validate_repo_id

from offline_rl._core.console import Report, note, progress
from offline_rl._core.errors import OfflineRLError
from offline_rl._core.files import sha256_of
from offline_rl._core.paths import minari_home
from offline_rl._schema.dataset_ids import EMBEDDED_ID
from offline_rl._sources.catalogue import nearest, official_ids
from offline_rl._sources.hub_client import FAILURES, STALL_SECONDS, HubClient, failure, httpx, status_of

OWNER = "farama-minari"
CONTACT_SECONDS = 4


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
    hub = HubClient()
    try:
        revision, files = _list_files(hub, dataset_id)
    except FAILURES as error:
        raise OfflineRLError(
            f"{dataset_id} is not in {minari_home()}, and {failure(error)} Or copy the dataset into that folder, "
            f"or use the embedded one, {EMBEDDED_ID}.{'' if dataset_id in official_ids() else nearest(dataset_id)}"
        ) from None
    total = sum(file.size for file in files)
    note(f"Downloading {dataset_id} ({total / 1e6:,.1f} MB) from {constants.ENDPOINT}")
    _drop_strays(folder, files)
    try:
        with progress("downloading", total, "bytes") as report:
            before = 0
            for file in files:
                _download_file(hub, dataset_id, file, folder, functools.partial(_report_after, report, before))
                before += file.size
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise OfflineRLError(
            f"Downloading {dataset_id} stopped, as {failure(error)} The next fetch goes on from where it stopped."
        ) from None
    hashes = {file.name: sha256_of(folder / file.name) if len(file.checksum) != 64 else file.checksum for file in files}
    return {"kind": "hub", "repository": _repository(dataset_id), "revision": revision, "files": hashes}


def list_remote(prefix: str) -> list[dict[str, Any]]:
    """The hub's datasets whose IDs start so, with their download sizes."""
    hub = HubClient()
    sizes: collections.Counter[str] = collections.Counter()
    try:
        _revision(hub, f"{OWNER}/mujoco")  # It fails in seconds if there is no hub.
        for found in hub.listing(f"{constants.ENDPOINT}/api/datasets?author={OWNER}"):
            group = found["id"].partition("/")[2]
            if group.startswith(prefix) or prefix.startswith(f"{group}/"):
                for entry in _tree(hub, found["id"], "main", ""):
                    dataset_id, is_data, _ = f"{group}/{entry.path}".partition("/data/")
                    if is_data and dataset_id.startswith(prefix):
                        sizes[dataset_id] += entry.size
    except FAILURES as error:
        raise OfflineRLError(f"Cannot list the datasets, as {failure(error)}") from None
    return [{"dataset_id": dataset_id, "where": "hub", "bytes": size} for dataset_id, size in sorted(sizes.items())]


def _report_after(report: Report, before: int, done: int) -> None:
    report(before + done)


def _repository(dataset_id: str) -> str:
    return f"{OWNER}/{dataset_id.partition('/')[0]}"


def _revision(hub: HubClient, repository: str) -> str | None:
    """The repository's newest commit; None if the hub has no such repository."""
    try:
        validate_repo_id(repository)
        # A hub that cannot be reached is not tried again: the user should hear of it in seconds.
        return hub.json(f"{constants.ENDPOINT}/api/datasets/{repository}", CONTACT_SECONDS, reconnect=False)["sha"]
    except HFValidationError:
        return None
    except HfHubHTTPError as error:
        if status_of(error) in (401, 404):  # Without a token, the hub answers 401 for a missing repository.
            return None
        raise


def _list_files(hub: HubClient, dataset_id: str) -> tuple[str, list[_File]]:
    repository, path = _repository(dataset_id), PurePosixPath(dataset_id.partition("/")[2])
    revision = _revision(hub, repository)
    entries = _tree(hub, repository, revision, str(path / "data")) if revision else []
    files = []
    for entry in entries:
        where = PurePosixPath(entry.path)
        if not where.is_relative_to(path / "data") or ".." in where.parts:
            raise OfflineRLError(f"The hub lists {entry.path!r}, which is outside {dataset_id}. Check HF_ENDPOINT.")
        url = hf_hub_url(repository, entry.path, repo_type="dataset", revision=revision)
        checksum = entry.lfs.sha256 if entry.lfs else entry.blob_id
        files.append(_File(url, str(where.relative_to(path)), entry.size, checksum))
    if not revision or not files:
        known = _index(hub, repository, revision) if revision else []
        if dataset_id in known:
            raise OfflineRLError(f"The hub lists {dataset_id} but has no files for it. Tell its publisher.")
        public = " among the data that needs no token" if hub.token_rejected else ""
        raise OfflineRLError(
            f"There is no dataset {dataset_id} in the store, in {minari_home()} or on the hub{public}."
            f"{nearest(dataset_id, known) or ' Check the ID.'}"
        )
    return revision, files


def _tree(hub: HubClient, repository: str, revision: str, path: str) -> list[RepoFile]:
    below = f"/{quote(path, safe='')}" if path else ""
    try:
        entries = hub.listing(f"{constants.ENDPOINT}/api/datasets/{repository}/tree/{revision}{below}?recursive=true")
    except HfHubHTTPError as error:
        if status_of(error) == 404:
            return []
        raise
    return [RepoFile(**entry) for entry in entries if entry["type"] == "file"]


def _index(hub: HubClient, repository: str, revision: str) -> list[str]:
    """The IDs that a repository says it holds."""
    url = hf_hub_url(repository, "namespace_metadata.json", repo_type="dataset", revision=revision)
    try:
        return [dataset_id for dataset_id in hub.json(url)["datasets"] if isinstance(dataset_id, str)]
    except FAILURES:
        return []


def _partial(folder: Path, file: _File) -> Path:
    # Named by content, so that bytes from another revision are never continued.
    return folder / f"{hashlib.sha256(file.checksum.encode()).hexdigest()}.partial"


def _drop_strays(folder: Path, files: list[_File]) -> None:
    wanted = {folder / file.name for file in files} | {_partial(folder, file) for file in files}
    for path in list(folder.rglob("*")):
        if path.is_file() and path not in wanted:
            path.unlink()


def _download_file(hub: HubClient, dataset_id: str, file: _File, folder: Path, report: Report) -> None:
    target, partial = folder / file.name, _partial(folder, file)
    if file.matches(target):
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    for _ in range(2):
        partial.touch()
        hub.retrying(lambda: _continue(hub, file, partial, report), advanced=lambda: partial.stat().st_size)
        if file.matches(partial):
            partial.replace(target)
            return
        partial.unlink()
    shutil.rmtree(folder)
    raise OfflineRLError(
        f"{file.name} of {dataset_id} does not match the hub's checksum, in two downloads. Nothing was stored. "
        "Try again later, or without any proxy or mirror."
    )


def _continue(hub: HubClient, file: _File, partial: Path, report: Report) -> None:
    done = partial.stat().st_size
    if done >= file.size:
        return
    headers = hub.headers | {"Accept-Encoding": "identity"} | ({"Range": f"bytes={done}-"} if done else {})
    with hub.session.stream("GET", file.url, headers=headers, timeout=STALL_SECONDS) as response:
        hf_raise_for_status(response)
        with partial.open("ab" if response.status_code == 206 else "wb") as output:
            for chunk in response.iter_bytes():
                output.write(chunk)
                report(output.tell())
                if output.tell() > file.size:
                    return
            if output.tell() < file.size:
                raise httpx.ReadError("the connection closed early")
