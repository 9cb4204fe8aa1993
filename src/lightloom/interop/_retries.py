"""Classification of a platform's request errors, and retries with exponential backoff.

Perceval's handlers wrap the errors of `requests` in several ways, so the cause is looked up along
the exception chain.
"""

import re
import ssl
import sys
import time
from collections.abc import Callable
from typing import Any

from lightloom._errors import RunError, escape_controls

_INITIAL_DELAY_SECONDS = 0.05
_MAX_DELAY_SECONDS = 5.0

_AUTHENTICATION_STATUSES = (401, 403)
_TRANSIENT_CLIENT_STATUSES = (408, 409, 421, 423, 425, 429)
# Gateways also send these client errors after they have forwarded a request.
_AMBIGUOUS_CLIENT_STATUSES = (408, 409, 499)
# For a failed POST, Quandela's handler keeps the status only in its message.
_STATUS_IN_MESSAGE = re.compile(r"answered with status code (\d{3})")


class RequestFailure:
    """What an exception says about a request.

    Args:
        error: The exception that the request raised.
        outer_error: The exception that was being handled when the request started. Python chains
            it to `error`, but it says nothing about this request.
    """

    def __init__(self, error: BaseException, outer_error: BaseException | None) -> None:
        self._chain: list[BaseException] = []
        cause: BaseException | None = error
        while cause is not None and cause is not outer_error and cause not in self._chain:
            self._chain.append(cause)
            cause = cause.__cause__ or cause.__context__
        self.status = next(filter(None, map(_get_status, self._chain)), None)

    @property
    def is_transient(self) -> bool:
        """Whether the same request may succeed later."""
        from requests import exceptions

        if self.status is not None:
            return self.status in _TRANSIENT_CLIENT_STATUSES or self.status >= 500
        return not self._has_cause(ssl.SSLCertVerificationError) and self._has_cause(
            ConnectionError,
            TimeoutError,
            exceptions.ConnectionError,
            exceptions.Timeout,
            exceptions.ChunkedEncodingError,
            exceptions.ContentDecodingError,
            exceptions.JSONDecodeError,
        )

    @property
    def is_definite(self) -> bool:
        """Whether the request certainly had no effect: it was rejected, or never connected."""
        from requests import ConnectTimeout
        from urllib3.exceptions import NewConnectionError

        if self.status is not None:
            return 400 <= self.status < 500 and self.status not in _AMBIGUOUS_CLIENT_STATUSES
        return self._has_cause(ConnectTimeout, NewConnectionError, ssl.SSLCertVerificationError)

    def describe(self) -> str:
        if self.status is not None:
            return f"HTTP {self.status}"
        return f"{type(self._chain[0]).__name__}: {escape_controls(str(self._chain[0]))}"

    def _has_cause(self, *types: type[BaseException]) -> bool:
        return any(isinstance(cause, types) for cause in self._chain)


def _get_status(error: BaseException) -> int | None:
    status = getattr(getattr(error, "response", error), "status_code", None)
    if isinstance(status, int):
        return status
    match = _STATUS_IN_MESSAGE.search(str(error))
    return int(match[1]) if match else None


class Backoff:
    """Paces the requests of one layer call, until `timeout` seconds have passed."""

    def __init__(self, platform_name: str, timeout: float) -> None:
        self._platform_name = platform_name
        self._timeout = timeout
        self._deadline = time.monotonic() + timeout
        self._delay = _INITIAL_DELAY_SECONDS

    def reset_delay(self) -> None:
        self._delay = _INITIAL_DELAY_SECONDS

    def wait(self, reason: str) -> None:
        """Sleep, twice as long as last time. After the deadline, raise `TimeoutError`."""
        remaining = self._deadline - time.monotonic()
        if remaining <= 0:
            raise TimeoutError(
                f"after {self._timeout:g} s on {self._platform_name}, {reason}. Run again to resume"
            )
        time.sleep(min(self._delay, remaining))
        self._delay = min(2 * self._delay, _MAX_DELAY_SECONDS)

    def retry[T](self, request: Callable[..., T], *arguments: Any) -> T:
        """Call `request` until it does not fail transiently. A `RunError` is never retried."""
        outer_error = sys.exception()
        while True:
            try:
                return request(*arguments)
            except RunError:
                raise
            except Exception as error:
                failure = RequestFailure(error, outer_error)
                if failure.status in _AUTHENTICATION_STATUSES:
                    raise RunError(
                        f"{self._platform_name} rejected the token (HTTP {failure.status}): check "
                        "that it is valid, has not expired and has access to this platform"
                    ) from error
                if not failure.is_transient:
                    raise
                self.wait(f"requests still fail ({failure.describe()})")
