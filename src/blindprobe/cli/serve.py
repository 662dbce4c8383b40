"""`blindprobe serve`."""

from contextlib import closing, suppress
from typing import Annotated

from cyclopts import Parameter

from blindprobe.options.model import ModelOptions

_DEFAULT_OPTIONS = ModelOptions()


def run_serve_command(
    model: str,
    /,
    *,
    port: int = 8000,
    access: str = "top-5",
    min_score: float | None = None,
    decimals: int | None = None,
    latency: float = 0.0,
    rate: float | None = None,
    options: Annotated[ModelOptions, Parameter(name="*")] = _DEFAULT_OPTIONS,
) -> int:
    """Serve a local model on 127.0.0.1, as a mock service for a test audit at no cost. POST an image's bytes to it.

    Parameters
    ----------
    model
        A local model, as for audit.
    port
        The TCP port. 0 selects any free port.
    access
        The contents of a response: scores, top-K, label or labels-K.
    min_score
        Omit the labels whose score is below this value.
    decimals
        Round the scores to this number of decimals.
    latency
        Seconds to add to each request.
    rate
        The maximum number of requests per second. Further requests get HTTP 429.
    """
    from blindprobe.cli.mock_server import ModelServer, ServerConfig
    from blindprobe.errors import UsageError
    from blindprobe.options.victim import VictimOptions
    from blindprobe.responses.access import Access
    from blindprobe.threat.pixel_format import PixelFormat
    from blindprobe.victims.factory import open_victim

    server_config = ServerConfig(Access.from_options(access, min_score), decimals, latency, rate)
    with closing(open_victim(model, VictimOptions(**vars(options)), PixelFormat())) as victim:
        if victim.info.is_remote:
            raise UsageError("MODEL must be a local model for serve, got a service")
        with ModelServer(victim, server_config, port) as server, suppress(KeyboardInterrupt):
            print(
                f"Serving {victim.info.description} ({server_config.access}) at {server.url}  Ctrl-C stops it.",
                flush=True,
            )
            server.serve_forever()
    return 0
