"""Why the service refuses a request, besides the errors of `kvexport.errors`."""

from kvexport.errors import RequestError


class TooManyKeysError(RequestError):
    """The request is past --max-keys, or has too many entries."""


class ReplyTooLargeError(RequestError):
    """The reply would be past --max-reply-mb."""


class SearchTooLargeError(RequestError):
    """The request is past --max-top or --max-search-work."""


class OverloadedError(Exception):
    def __str__(self) -> str:
        return f"the server is past its capacity: {self.args[0]}. Try again"


class NotReadyError(Exception):
    """The message names no store or model, because probes need no key."""
