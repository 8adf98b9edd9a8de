"""Requests to the hub: the user's token and proxy, time limits, rate limits and retries."""

import itertools
import logging
import os
import re
import time
from collections.abc import Callable
from typing import Any, TypeVar

from huggingface_hub import constants
from huggingface_hub.errors import HfHubHTTPError, OfflineModeIsEnabled
from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status

from offline_rl._core.console import note, warn
from offline_rl._core.errors import OfflineRLError, first_line

try:
    from huggingface_hub.utils import httpx
except ImportError:  # Early 1.x releases use httpx itself, and do not export it.
    import httpx  # type: ignore[no-redef]

STALL_SECONDS = 30
ATTEMPTS = 5
LONGEST_WAIT_SECONDS = 360
"""The hub counts requests in windows of five minutes."""
MAX_PAGES = 1000

# The last four come from a server that answers, but is not a hub.
FAILURES = (httpx.HTTPError, httpx.InvalidURL, OfflineModeIsEnabled, ValueError, TypeError, KeyError, AttributeError)
TOKEN_FIX = "Run `hf auth login`, or set HF_TOKEN to a valid token."

Result = TypeVar("Result")


class HubClient:
    def __init__(self) -> None:
        logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
        self.session = _session()
        self.headers = build_hf_headers()
        self.token_rejected = False
        if not all(value.isascii() and value.isprintable() for value in self.headers.values()):
            self._drop_token()

    def json(self, url: str, seconds: float = STALL_SECONDS, reconnect: bool = True) -> Any:
        return self.retrying(lambda: self._get(url, seconds), reconnect).json()

    def listing(self, url: str) -> list[Any]:
        """Every page's entries. HfApi's own paging has no time limit, and waits out a rate limit without a word."""
        entries = []
        for _ in range(MAX_PAGES):
            response = self.retrying(lambda: self._get(url, STALL_SECONDS))
            entries += response.json()
            if not (url := response.links.get("next", {}).get("url", "")):
                return entries
        raise ValueError(f"its listing goes on past {MAX_PAGES:,} pages")

    def retrying(
        self, action: Callable[[], Result], reconnect: bool = True, advanced: Callable[[], int] = int
    ) -> Result:
        """Retry rate limits, server errors and broken connections. An attempt that got further resets the count."""
        failures, furthest = 0, advanced()
        while True:
            try:
                return action()
            except (HfHubHTTPError, httpx.TransportError) as error:
                code = status_of(error)
                if code == 401 and "authorization" in self.headers:  # It answers so even for public data.
                    self._drop_token()
                    continue
                failures = 1 if advanced() > furthest else failures + 1
                furthest = max(furthest, advanced())
                wait = _asked_wait(error) or 0.25 * 2 ** (failures - 1)
                passing = (code in (408, 429) or code >= 500) if code else reconnect
                if not passing or failures == ATTEMPTS or wait > LONGEST_WAIT_SECONDS:
                    raise
                note(f"Hub: {reason(error)}; trying again in {wait:g} s.")
                time.sleep(wait)

    def _get(self, url: str, seconds: float) -> Any:
        response = self.session.get(url, headers=self.headers, timeout=seconds)
        hf_raise_for_status(response)
        return response

    def _drop_token(self) -> None:
        self.headers, self.token_rejected = build_hf_headers(token=False), True
        names = [name for name in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN") if os.environ.get(name)]
        where = names[0] if names else constants.HF_TOKEN_PATH
        warn(f"The hub does not accept the token in {where}; going on without it. {TOKEN_FIX}")


def status_of(error: Exception) -> int | None:
    return error.response.status_code if isinstance(error, HfHubHTTPError) else None


def reason(error: Exception) -> str:
    if status_of(error) == 429:
        return "its rate limit is used up (429)"
    if isinstance(error, HfHubHTTPError):
        return f"it answered {error.response.status_code} {error.response.reason_phrase}"
    return "HF_HUB_OFFLINE is set" if isinstance(error, OfflineModeIsEnabled) else first_line(error)


def failure(error: Exception) -> str:
    """What went wrong and what to do, as sentences that begin in lower case."""
    hub, code = f"the hub at {constants.ENDPOINT}", status_of(error) or 0
    if code == 429:
        when = f"in {wait:,} s" if (wait := _asked_wait(error)) else "later"
        return f"{hub} refused: {reason(error)}. Try again {when}. With a token (`hf auth login`) the limit is higher."
    if code in (401, 403):
        return f"{hub} refused: {reason(error)}. The data may be private or gated. {TOKEN_FIX}"
    if code >= 500:
        return f"{hub} has a fault: {reason(error)}. Try again later."
    return f"{hub} cannot be reached: {reason(error)}. Check {', '.join(['the network', *_proxies()])} and HF_ENDPOINT."


def _asked_wait(error: Exception) -> int | None:
    """Seconds, from `RateLimit: "api";r=0;t=N` or from `Retry-After`."""
    if not isinstance(error, HfHubHTTPError):
        return None
    headers = error.response.headers
    resets = re.findall(r";\s*r\s*=\s*0\s*;\s*t\s*=\s*([0-9]{1,9})", headers.get("RateLimit", ""))
    if resets and error.response.status_code == 429:
        return max(map(int, resets)) + 1  # The hub rounds down.
    return int(asked) if re.fullmatch("[0-9]{1,9}", asked := headers.get("Retry-After", "")) else None


def _proxies() -> list[str]:
    """The variables that name a proxy. Their values are never shown, as they may hold a password."""
    names = itertools.chain.from_iterable((n.upper(), n) for n in ("all_proxy", "https_proxy", "http_proxy"))
    return [name for name in names if os.environ.get(name)]


def _session() -> Any:
    try:
        return get_session()
    except ImportError as error:
        if not (socks := [name for name in _proxies() if os.environ[name].lower().startswith("socks")]):
            raise
        raise OfflineRLError(
            f"{socks[0]} names a SOCKS proxy, and reaching the hub through one needs another package. "
            f"Run `pip install socksio`, or unset {socks[0]}."
        ) from error
    except (ValueError, httpx.InvalidURL):
        raise OfflineRLError(
            f"The hub's client cannot use the proxy in {' or '.join([*_proxies(), 'NO_PROXY'])}. "
            "Write it as http://HOST:PORT or socks5://HOST:PORT, or unset it."
        ) from None
    except OSError as error:
        raise OfflineRLError(
            f"The hub's client cannot load its certificates ({first_line(error)}). Check SSL_CERT_FILE."
        ) from None
