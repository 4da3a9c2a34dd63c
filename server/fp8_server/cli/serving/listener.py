"""The address that `serve` listens on, and its socket."""

import ipaddress
import logging
import os
import socket

logger = logging.getLogger(__name__)

_SEND_BUFFER_BYTES = 256 * 1024  # The kernel's own limit would hide a stalled reader for megabytes of tokens.


def listening_address(hostname: str | None, as_launcher: bool) -> str:
    if as_launcher:
        hostname = hostname or os.environ.get("HOSTNAME") or "0.0.0.0"
    elif hostname in (None, "localhost"):
        hostname = "127.0.0.1"
    try:
        return str(ipaddress.ip_address(hostname or ""))
    except ValueError:
        if not as_launcher:
            raise ValueError(f"--hostname must be an IP address, such as 0.0.0.0, not {hostname!r}.") from None
        # Docker and Kubernetes set HOSTNAME to the container's name.
        logger.info("The hostname %r is not an IP address, so the server listens on 0.0.0.0.", hostname)
        return "0.0.0.0"


def bind(address: str, port: int) -> socket.socket:
    """Find out now if the port is taken. It refuses connections until it is listened on, once the engine is ready."""
    listener = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER_BYTES)
    try:
        listener.bind((address, port))
    except OSError as error:
        listener.close()
        raise ValueError(f"Cannot listen on {address}:{port}: {error.strerror}. Change --port or --hostname.") from None
    return listener
