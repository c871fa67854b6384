"""Why a request to a remote store failed, and whether to send it again. Each driver has errors of its own."""

import errno
import re
from collections.abc import Callable
from typing import Any, TypeVar

ATTEMPTS = 4
FIRST_WAIT = 0.5  # Seconds, at most; it doubles with each attempt.
LONGEST_WAIT = 30  # Whatever a server's Retry-After asks for.
PASSING_STATUSES = {408, 429, *range(500, 600)}
MEANINGS = {
    401: "it needs credentials, or does not accept those given",
    403: "access is forbidden; check the permissions, and that a signed URL is whole and has not expired",
    404: "there is no such file, repository or revision",
    429: "it is getting too many requests; try again later, or with fewer --workers",
    **dict.fromkeys(range(500, 600), "it is failing or overloaded; try again later"),
}

Result = TypeVar("Result")


def retried(request: Callable[[], Result]) -> Result:
    import tenacity  # Late, so that an export from a local file does not pay for it.

    backoff = tenacity.wait_random_exponential(multiplier=FIRST_WAIT)
    return tenacity.Retrying(
        retry=tenacity.retry_if_exception(_may_pass),
        stop=tenacity.stop_after_attempt(ATTEMPTS) | tenacity.stop_after_delay(120),
        wait=lambda attempt: max(backoff(attempt), _retry_after(attempt)),
        reraise=True,
    )(request)


def is_missing(error: BaseException) -> bool:
    return isinstance(error, FileNotFoundError) or _status(error) in (404, 410)


def is_refusal(error: BaseException) -> bool:
    """The server answered, and would answer the same again."""
    return _status(error) not in (None, *PASSING_STATUSES)


def failed_condition(error: BaseException | None) -> int | None:
    """412 if S3 found the condition of a write untrue, and 501 if it knows no conditions. s3fs wraps its answer."""
    answer = _response(error and error.__cause__)
    status = answer.get("ResponseMetadata", {}).get("HTTPStatusCode") if isinstance(answer, dict) else None
    return int(status) if status in (412, 501) else None


def explained(error: BaseException) -> str:
    if status := _status(error):
        return f"the server answered {status}: {MEANINGS.get(status, 'check the URL')}"
    if _is_connection_refused(error):
        return "the connection was refused; check the host and port, and that the server is running"
    return f"{type(error).__name__}: {error}"


def _may_pass(error: BaseException) -> bool:
    lasting = isinstance(error, FileNotFoundError | PermissionError | ValueError) or "Credentials" in repr(type(error))
    return isinstance(error, Exception) and not lasting and not (is_refusal(error) or failed_condition(error))


def _response(error: BaseException | None) -> Any:
    """aiohttp's errors have the status and headers themselves; those of httpx and requests hold a response."""
    return getattr(error, "response", error)


def _status(error: BaseException) -> int | None:
    response = _response(error)
    status = getattr(response, "status", None) or getattr(response, "status_code", None)
    return status if isinstance(status, int) and status >= 400 else None


def _retry_after(attempt: Any) -> float:
    headers = getattr(_response(attempt.outcome.exception()), "headers", None) or {}
    seconds = headers.get("Retry-After", "")
    return min(float(seconds), LONGEST_WAIT) if re.fullmatch("[0-9]+", seconds) else 0


def _is_connection_refused(error: BaseException | None) -> bool:
    for _ in range(8):  # Drivers wrap it several times, and a chain of errors can be a loop.
        if error is None or getattr(error, "errno", None) == errno.ECONNREFUSED:
            return error is not None
        error = error.__cause__ or error.__context__
    return False
