"""The image's health check. It looks for the server's socket, since flags can move it from where PORT says."""

import http.client
import sys

import psutil

COMMANDS = ("text-generation-launcher", "fp8-server")


def is_healthy() -> bool:
    for connection in psutil.net_connections("tcp"):
        if connection.status != psutil.CONN_LISTEN or connection.pid is None:
            continue
        if any(word.endswith(COMMANDS) for word in psutil.Process(connection.pid).cmdline()):
            host, port = connection.laddr
            client = http.client.HTTPConnection({"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host), port, timeout=4)
            client.request("GET", "/health")
            return client.getresponse().status == 200
    return False


if __name__ == "__main__":
    sys.exit(0 if is_healthy() else 1)
