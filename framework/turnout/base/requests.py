"""Calls to an object store through fsspec: finding the back end, trying again, and saying what went wrong."""

__lazy_modules__ = ["fsspec"]

import errno
import os
import random
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any

import fsspec

from turnout.base.errors import UserError

CONCURRENCY = 32
"""The requests that a process has under way at once, at most."""
OUTAGE_SECONDS = 20 * 60
"""How long a store that has answered before is tried again. It is below a run's usual `train.timeout_seconds`."""
FIRST_SECONDS = 5
"""The same for one that never has, whose address is more likely wrong."""

_EXTRAS = {"s3": "s3", "gs": "gs", "gcs": "gs", "http": "https", "https": "https"}
_WORTH_RETRYING = (408, 429, *range(500, 600))
_answered: set[str] = set()
_may_wait = ContextVar("may wait", default=True)


class _WouldWait(BaseException):
    """No handler of errors is meant to see it."""


class StoreError(UserError):
    """It is no `OSError`, so that a store that cannot be asked never passes for a file that is not there."""


def back_end(scheme: str, **options: Any) -> Any:
    """Each finds its credentials and its endpoint in its own ways."""
    try:
        if scheme == "s3":
            configured = fsspec.config.conf.get(scheme, {}).get("config_kwargs", {})
            options["config_kwargs"] = {"max_pool_connections": 2 * CONCURRENCY, **configured}
        return fsspec.filesystem(scheme, use_listings_cache=False, **options)
    except ImportError as error:
        remedy = f"Install Turnout's `{_EXTRAS[scheme]}` extra, such as with pip install '.[{_EXTRAS[scheme]}]'."
        raise StoreError(
            f"{scheme}:// needs a package that is missing. {remedy if scheme in _EXTRAS else error}"
        ) from None
    except ValueError:
        raise StoreError(f"No back end reads {scheme}:// URLs. Use s3, gs, hf or https, or a local path.") from None


def request[Result](url: str, call: Callable[[], Result]) -> Result:
    """Raises `FileNotFoundError`, `FileExistsError` or `StoreError`. The cause is dropped: it may quote a secret."""
    refuse_to_wait()
    store, began, pause = "/".join(url.split("/")[:3]), time.monotonic(), 0.1
    while True:
        try:
            result = call()
        except UserError:
            raise
        except Exception as error:
            if (final := _final(url, error)) is not None:
                _answered.add(store)
                raise final from None
            if (waited := time.monotonic() - began) > (OUTAGE_SECONDS if store in _answered else FIRST_SECONDS):
                raise StoreError(
                    f"{url} could not be reached in {waited:.0f} seconds ({type(error).__name__}: {error}). "
                    "Check the network, and the endpoint."
                ) from None
            time.sleep(random.uniform(pause / 2, pause))
            pause = min(2 * pause, 10)
        else:
            _answered.add(store)
            return result


def concurrently[Item, Result](function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """For calls that mostly wait for a store."""
    with ThreadPoolExecutor(CONCURRENCY, "turnout-store") as pool:
        return list(pool.map(function, items))


def from_cache_or_concurrently[Item](read: Callable[[Item], None], items: Iterable[Item]) -> None:
    """Threads cost more than a read from the cache does, so only the calls that turn out to need a store get one."""
    missed, token = [], _may_wait.set(False)
    try:
        for item in items:
            try:
                read(item)
            except _WouldWait:
                missed.append(item)
    finally:
        _may_wait.reset(token)
    concurrently(read, missed)


def refuse_to_wait() -> None:
    """Comes before any wait. In the first pass of `from_cache_or_concurrently` it puts the call off."""
    if not _may_wait.get():
        raise _WouldWait


def changed(url: str) -> StoreError:
    return StoreError(f"{url} changed while it was being read. Restore it, or start a new run.")


def _final(url: str, error: Exception) -> Exception | None:
    """What to raise, unless another try may succeed. The back ends share few classes of error."""
    cause, name = error.__cause__ or error, type(error).__name__
    response = getattr(cause, "response", None)
    if isinstance(response, dict):
        status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        status = 408 if response.get("Error", {}).get("Code") == "RequestTimeout" else status
    else:
        status = (
            getattr(cause, "status", None) or getattr(response, "status_code", None) or getattr(cause, "code", None)
        )
    if name == "FileExpired":
        return changed(url)
    if isinstance(error, FileExistsError) or status == 412:
        return FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), url)
    if status in (401, 403) or isinstance(error, PermissionError) or "Credential" in name:
        return StoreError(f"Access to {url} is denied ({error}). Check the credentials, and what they may do.")
    # HTTP's back end reports any failure to ask as a missing file, with that failure as its cause.
    if status == 404 or (isinstance(error, FileNotFoundError) and isinstance(cause, FileNotFoundError)):
        if "bucket does not exist" in str(error):
            return StoreError(f"{url} is not there: its bucket does not exist. Check the name and the endpoint.")
        return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), url)
    refused = isinstance(status, int) and status >= 400 and status not in (409, *_WORTH_RETRYING)
    if refused or isinstance(error, ValueError | TypeError | NotImplementedError) or name == "ParamValidationError":
        return StoreError(f"The store refuses a request for {url} ({name}: {error}). Check the URL.")
    return None
