"""Exception types, distinguished by their cause and by whether they end one image or the entire run."""


class BlindprobeError(Exception):
    """Base class of the errors whose message is shown without a traceback."""


class UsageError(BlindprobeError):
    """The input or an option is invalid. The command exits with status 2."""


class ImageError(BlindprobeError):
    """An image cannot be read. Its result rows get the status `error`, and the run continues."""


class VictimError(BlindprobeError):
    """The victim raised an exception or returned an unparsable response. Only the current image fails."""


class TransientError(VictimError):
    """A request failed, and a retry may succeed. `retry_after` is the delay that the service requests, in seconds."""

    def __init__(self, message: str, *, retry_after: float | None = None, is_throttled: bool = False) -> None:
        super().__init__(message)
        self.retry_after = retry_after
        self.is_throttled = is_throttled


class NoGradientsError(BlindprobeError):
    """The model's input gradients are unavailable. The audit continues without the white-box attack."""


class RunAborted(BlindprobeError):
    """No further query can be sent, because of a limit, invalid credentials or an exhausted quota. It is resumable."""


class SpendingLimitReached(RunAborted):
    """A further query could exceed `--max-queries` or `--max-cost`."""


class AccessBlocked(RunAborted):
    """A service that accepted earlier queries now denies access. Images in progress get the status `blocked`."""


def summarize_error(error: BaseException) -> str:
    """Return the type of `error` and the first line of its message, truncated to 300 characters."""
    return f"{type(error).__name__}: {' '.join(str(error).strip().splitlines()[:1])[:300]}"
