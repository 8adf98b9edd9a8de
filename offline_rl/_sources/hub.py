"""Downloads from Minari's Hugging Face repositories: pinned to one commit, resumable and checked.

The requests use huggingface_hub's session, token and errors. Its own download is not used: that starts again from
the first byte after a kill, checks no checksum, and waits out a rate limit of any length.
"""

import collections
import contextlib
import hashlib
import logging
import os
import re
import shutil
import time
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar
from urllib.parse import quote

from huggingface_hub import constants, hf_hub_url
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, OfflineModeIsEnabled
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status, validate_repo_id

from offline_rl._core.console import Report, note, progress, warn
from offline_rl._core.errors import OfflineRLError, first_line
from offline_rl._core.files import sha256_of
from offline_rl._core.paths import minari_home
from offline_rl._schema.dataset_ids import EMBEDDED_ID
from offline_rl._sources.catalogue import nearest, official_ids

try:
    from huggingface_hub.utils import httpx
except ImportError:  # Early 1.x releases use httpx itself, and do not export it.
    import httpx  # type: ignore[no-redef]

OWNER = "farama-minari"
CONTACT_SECONDS = 4
STALL_SECONDS = 30
ATTEMPTS = 5
LONGEST_WAIT_SECONDS = 360
"""The hub counts requests in windows of five minutes."""
MAX_PAGES = 1000

# The last four come from a server that answers, but is not a hub.
_FAILURES = (httpx.HTTPError, httpx.InvalidURL, OfflineModeIsEnabled, ValueError, TypeError, KeyError, AttributeError)
_TOKEN_FIX = "Run `hf auth login`, or set HF_TOKEN to a valid token."

Result = TypeVar("Result")


def download(dataset_id: str, folder: Path) -> dict[str, Any]:
    """Fill `folder` with the dataset's verified files, and say where they came from."""
    hub = _Hub()
    group, _, path = dataset_id.partition("/")
    repository = f"{OWNER}/{group}"
    try:
        revision = hub.revision(repository)
        files = hub.files(repository, revision, f"{path}/data") if revision else []
    except _FAILURES as error:
        raise OfflineRLError(
            f"{dataset_id} is not in {minari_home()}, and {_failure(error)} Or copy the dataset into that folder, "
            f"or use the embedded one, {EMBEDDED_ID}.{'' if dataset_id in official_ids() else nearest(dataset_id)}"
        ) from None
    if not files:
        raise _not_found(hub, dataset_id, hub.index(repository, revision) if revision else [])
    targets = {}
    for file in files:
        remote = PurePosixPath(file.path)
        if not remote.is_relative_to(f"{path}/data") or ".." in remote.parts:
            raise OfflineRLError(f"The hub lists {file.path!r}, which is outside {dataset_id}. Check HF_ENDPOINT.")
        targets[folder / remote.relative_to(path)] = file
    wanted = {*targets, *(_partial(folder, file) for file in files)}
    for stray in [stray for stray in folder.rglob("*") if stray.is_file() and stray not in wanted]:
        stray.unlink()

    total = sum(file.size for file in files)
    note(f"Downloading {dataset_id} ({total / 1e6:,.1f} MB) from {constants.ENDPOINT}")
    finished = 0
    try:
        with progress("downloading", total, "bytes") as report:
            for target, file in targets.items():
                url = hf_hub_url(repository, file.path, repo_type="dataset", revision=revision)
                if not hub.save(url, file, _partial(folder, file), target, finished, report):
                    shutil.rmtree(folder)
                    raise OfflineRLError(
                        f"{target.name} of {dataset_id} does not match the hub's checksum, in two downloads. Nothing "
                        "was stored. Try again later, or without any proxy or mirror."
                    )
                finished += file.size
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise OfflineRLError(
            f"Downloading {dataset_id} stopped, as {_failure(error)} The next fetch goes on from where it stopped."
        ) from None
    hashes = {
        target.relative_to(folder).as_posix(): file.lfs.sha256 if file.lfs else sha256_of(target)
        for target, file in targets.items()
    }
    return {"kind": "hub", "repository": repository, "revision": revision, "files": hashes}


def remote_sizes(prefix: str) -> dict[str, int]:
    """The download size of each of the hub's datasets whose ID starts so."""
    hub = _Hub()
    sizes: collections.Counter[str] = collections.Counter()
    try:
        hub.revision(f"{OWNER}/mujoco")  # It fails in seconds if there is no hub.
        for repository in hub.listing(f"{constants.ENDPOINT}/api/datasets?author={OWNER}"):
            group = repository["id"].partition("/")[2]
            if group.startswith(prefix) or prefix.startswith(f"{group}/"):
                for file in hub.files(repository["id"], "main"):
                    dataset_id, is_data, _ = f"{group}/{file.path}".partition("/data/")
                    if is_data and dataset_id.startswith(prefix):
                        sizes[dataset_id] += file.size
    except _FAILURES as error:
        raise OfflineRLError(f"Cannot list the datasets, as {_failure(error)}") from None
    return dict(sorted(sizes.items()))


class _Hub:
    """Requests with the user's token and proxy, time limits and retries."""

    def __init__(self) -> None:
        logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
        self.session = _session()
        self.headers = build_hf_headers()
        self.token_rejected = False
        if not all(value.isascii() and value.isprintable() for value in self.headers.values()):
            self._drop_token()

    def revision(self, repository: str) -> str | None:
        """The repository's newest commit; None if the hub has no such repository."""
        url = f"{constants.ENDPOINT}/api/datasets/{repository}"
        try:
            validate_repo_id(repository)
            # A hub that cannot be reached is not tried again: the user should hear of it in seconds.
            return self._get(url, CONTACT_SECONDS, reconnect=False).json()["sha"]
        except (HFValidationError, HfHubHTTPError) as error:
            if _status(error) in (0, 401, 404):  # Without a token, the hub answers 401 for a missing repository.
                return None
            raise

    def files(self, repository: str, revision: str, folder: str = "") -> list[RepoFile]:
        url = f"{constants.ENDPOINT}/api/datasets/{repository}/tree/{revision}/{quote(folder, safe='')}".rstrip("/")
        try:
            return [RepoFile(**entry) for entry in self.listing(f"{url}?recursive=true") if entry["type"] == "file"]
        except HfHubHTTPError as error:
            if _status(error) == 404:
                return []
            raise

    def index(self, repository: str, revision: str) -> list[str]:
        """The IDs that a repository says it holds."""
        url = hf_hub_url(repository, "namespace_metadata.json", repo_type="dataset", revision=revision)
        with contextlib.suppress(*_FAILURES):
            return list(map(str, self._get(url).json()["datasets"]))
        return []

    def listing(self, url: str) -> list[Any]:
        entries = []
        for _ in range(MAX_PAGES):
            response = self._get(url)
            entries += response.json()
            if "next" not in response.links:
                return entries
            url = response.links["next"]["url"]
        raise ValueError(f"its listing goes on past {MAX_PAGES:,} pages")

    def save(self, url: str, file: RepoFile, partial: Path, target: Path, finished: int, report: Report) -> bool:
        """Whether the target now matches the hub's checksum. `finished` bytes of other files count in the report."""

        def resume() -> None:
            start = partial.stat().st_size
            headers = self.headers | {"Accept-Encoding": "identity"} | ({"Range": f"bytes={start}-"} if start else {})
            with self.session.stream("GET", url, headers=headers, timeout=STALL_SECONDS) as response:
                hf_raise_for_status(response)
                with partial.open("ab" if response.status_code == 206 else "wb") as output:
                    for chunk in response.iter_bytes():
                        output.write(chunk)
                        report(finished + output.tell())
                        if output.tell() >= file.size:
                            return
            raise httpx.ReadError("the connection closed early")

        if _matches(target, file):
            return True
        target.parent.mkdir(parents=True, exist_ok=True)
        for _ in range(2):
            partial.touch()
            if partial.stat().st_size < file.size:
                self._retrying(resume, position=lambda: partial.stat().st_size)
            if _matches(partial, file):
                partial.replace(target)
                return True
            partial.unlink()
        return False

    def _get(self, url: str, seconds: float = STALL_SECONDS, reconnect: bool = True) -> Any:
        def request() -> Any:
            response = self.session.get(url, headers=self.headers, timeout=seconds)
            hf_raise_for_status(response)
            return response

        return self._retrying(request, reconnect)

    def _retrying(
        self, request: Callable[[], Result], reconnect: bool = True, position: Callable[[], int] = lambda: 0
    ) -> Result:
        """Retry rate limits, server errors and broken connections. An attempt that got further resets the count."""
        failures = 0
        furthest = position()
        while True:
            try:
                return request()
            except (HfHubHTTPError, httpx.TransportError) as error:
                status = _status(error)
                if status == 401 and "authorization" in self.headers:  # It answers so even for public data.
                    self._drop_token()
                    continue
                failures = 1 if position() > furthest else failures + 1
                furthest = max(furthest, position())
                wait = _asked_wait(error) or 0.25 * 2 ** (failures - 1)
                may_pass = (status in (408, 429) or status >= 500) if status else reconnect
                if not may_pass or failures == ATTEMPTS or wait > LONGEST_WAIT_SECONDS:
                    raise
                note(f"Hub: {_reason(error)}; trying again in {wait:g} s.")
                time.sleep(wait)

    def _drop_token(self) -> None:
        self.headers = build_hf_headers(token=False)
        self.token_rejected = True
        where = next(filter(os.environ.get, ["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"]), constants.HF_TOKEN_PATH)
        warn(f"The hub does not accept the token in {where}; going on without it. {_TOKEN_FIX}")


def _partial(folder: Path, file: RepoFile) -> Path:
    """Named by content, so that bytes from another revision are never continued."""
    return folder / f"{hashlib.sha256(file.blob_id.encode()).hexdigest()}.partial"


def _matches(path: Path, file: RepoFile) -> bool:
    if not path.is_file() or path.stat().st_size != file.size:
        return False
    if file.lfs:
        return sha256_of(path) == file.lfs.sha256
    return hashlib.sha1(b"blob %d\0" % file.size + path.read_bytes()).hexdigest() == file.blob_id  # As git names it.


def _not_found(hub: _Hub, dataset_id: str, listed: list[str]) -> OfflineRLError:
    if dataset_id in listed:
        return OfflineRLError(f"The hub lists {dataset_id} but has no files for it. Tell its publisher.")
    public = " among the data that needs no token" if hub.token_rejected else ""
    hint = nearest(dataset_id, listed) or " Check the ID."
    return OfflineRLError(f"There is no dataset {dataset_id} in {minari_home()} or on the hub{public}.{hint}")


def _status(error: Exception) -> int:
    """The HTTP status; 0 if the hub did not answer."""
    return error.response.status_code if isinstance(error, HfHubHTTPError) else 0


def _reason(error: Exception) -> str:
    if _status(error) == 429:
        return "its rate limit is used up (429)"
    if isinstance(error, HfHubHTTPError):
        return f"it answered {error.response.status_code} {error.response.reason_phrase}"
    return "HF_HUB_OFFLINE is set" if isinstance(error, OfflineModeIsEnabled) else first_line(error)


def _failure(error: Exception) -> str:
    """What went wrong and what to do, as sentences that begin in lower case."""
    hub = f"the hub at {constants.ENDPOINT}"
    reason = _reason(error)
    if _status(error) == 429:
        when = f"in {_asked_wait(error):,} s" if _asked_wait(error) else "later"
        return f"{hub} refused: {reason}. Try again {when}. With a token (`hf auth login`) the limit is higher."
    if _status(error) in (401, 403):
        return f"{hub} refused: {reason}. The data may be private or gated. {_TOKEN_FIX}"
    if _status(error) >= 500:
        return f"{hub} has a fault: {reason}. Try again later."
    return f"{hub} cannot be reached: {reason}. Check {', '.join(['the network', *_proxies()])} and HF_ENDPOINT."


def _asked_wait(error: Exception) -> int | None:
    """Seconds, from `RateLimit: "api";r=0;t=N` or from `Retry-After`."""
    headers: Any = error.response.headers if isinstance(error, HfHubHTTPError) else {}
    resets = re.findall(r";\s*r\s*=\s*0\s*;\s*t\s*=\s*([0-9]{1,9})", headers.get("RateLimit", ""))
    if resets and _status(error) == 429:
        return max(map(int, resets)) + 1  # The hub rounds down.
    asked = headers.get("Retry-After", "")
    return int(asked) if re.fullmatch("[0-9]{1,9}", asked) else None


def _proxies() -> list[str]:
    """The variables that name a proxy. Their values are never shown, as they may hold a password."""
    return sorted(name for name, value in os.environ.items() if value and re.fullmatch("(?i)(all|https?)_proxy", name))


def _session() -> Any:
    try:
        return get_session()
    except ImportError:  # The client imports only one thing on demand.
        fault = f"needs another package for the SOCKS proxy in {' or '.join(_proxies())}. Run `pip install socksio`"
    except (ValueError, httpx.InvalidURL):
        names = " or ".join([*_proxies(), "NO_PROXY"])
        fault = f"cannot use the proxy in {names}. Write it as http://HOST:PORT or socks5://HOST:PORT, or unset it"
    except OSError as error:
        fault = f"cannot load its certificates ({first_line(error)}). Check SSL_CERT_FILE"
    raise OfflineRLError(f"The hub's client {fault}.")
