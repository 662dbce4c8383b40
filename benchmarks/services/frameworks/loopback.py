"""Importing this module restricts Python's sockets to loopback. Other addresses are refused and logged."""

import sys
from pathlib import Path

_LOOPBACK_HOSTS = ("127.0.0.1", "::1", "localhost")


def _check_socket_event(event: str, arguments: tuple) -> None:
    if event in ("socket.connect", "socket.bind", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    else:
        return
    host = host.decode() if isinstance(host, bytes) else host
    if host not in _LOOPBACK_HOSTS:
        with Path("outside.log").open("a") as log:
            print(event, host, file=log)
        raise PermissionError(f"expected a loopback address, got {host}")


sys.addaudithook(_check_socket_event)
