"""Access to the Hugging Face Hub: bounded timeouts, and a fallback to the cache. Nothing is imported eagerly."""

import contextlib
import os
import sys
import threading
from collections.abc import Callable, Iterator

# Upper bound on the Hub client's timeouts. The client passes them to `selectors`, which raises OverflowError for 2**31
# milliseconds or more.
MAX_TIMEOUT_SECONDS = 600
_TIMEOUT_VARIABLE_NAMES = ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT")
_OFFLINE_MODE_LOCK = threading.RLock()


def limit_hub_timeouts() -> None:
    """Clamp the timeouts of `huggingface_hub` to `MAX_TIMEOUT_SECONDS`, in this process and its children.

    The library copies the environment into its `constants` module on import, so both are updated.
    """
    constants = sys.modules.get("huggingface_hub.constants")
    for name in _TIMEOUT_VARIABLE_NAMES:
        # Skip a variable that is unset or not an integer. `huggingface_hub` reports an invalid value itself.
        with contextlib.suppress(KeyError, ValueError):
            if int(os.environ[name]) > MAX_TIMEOUT_SECONDS:
                os.environ[name] = str(MAX_TIMEOUT_SECONDS)
        if constants is not None and getattr(constants, name) > MAX_TIMEOUT_SECONDS:
            setattr(constants, name, MAX_TIMEOUT_SECONDS)


def load_with_cache_fallback[Result](load_resource: Callable[[], Result]) -> Result:
    """Call `load_resource`, and retry it in offline mode if it fails. Raise the first error if both calls fail.

    The Hugging Face libraries fall back to their cache only for some errors, which exclude proxy errors.
    """
    try:
        return load_resource()
    except Exception:
        with contextlib.suppress(Exception), _enable_offline_mode():
            return load_resource()
        raise


@contextlib.contextmanager
def _enable_offline_mode() -> Iterator[None]:
    from huggingface_hub import constants

    with _OFFLINE_MODE_LOCK:
        was_offline = constants.HF_HUB_OFFLINE
        constants.HF_HUB_OFFLINE = True
        try:
            yield
        finally:
            constants.HF_HUB_OFFLINE = was_offline
