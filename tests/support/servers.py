"""A server in a process of its own, on a free loopback port, and a plain client for it."""

import contextlib
import http.client
import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import psutil
from prometheus_client.parser import text_string_to_metric_families

SERVE = (sys.executable, "-m", "fp8_server", "serve")
PATIENCE = 240  # Seconds. Only a failing test waits this long.


def wait_until(condition, what):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting until {what}"
        time.sleep(0.01)
    return result


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def strict_json(text):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=refuse)


class Reply(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    text: str

    @classmethod
    def read(cls, response):
        return cls(response.status, response.headers, response.read().decode())

    @property
    def json(self):
        return strict_json(self.text)

    @property
    def events(self):
        """The data of each server-sent event. `[DONE]` stays text."""
        assert self.text.endswith("\n\n")
        return [_event(block) for block in self.text.split("\n\n")[:-1] if block != ":"]


def _event(block):
    name, _, data = block.rpartition("\n")
    if data == "data: [DONE]":
        return "[DONE]"
    event = strict_json(data.removeprefix("data: "))
    assert name == (f"event: {event['type']}" if "type" in event else "")
    return event


class Server:
    """Launches at once. As a context manager, it waits until the server is ready and stops it afterwards."""

    def __init__(self, *flags, env=None, command=SERVE, port=0):
        self._log_file = tempfile.NamedTemporaryFile(suffix=".log")  # noqa: SIM115
        self.process = subprocess.Popen(
            [*command, *map(str, flags), "--port", str(port)],
            env={"OMP_NUM_THREADS": "1"} | dict(os.environ) | (env or {}),
            stdout=self._log_file,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        self.port = port

    def __enter__(self):
        try:
            return self.wait_until_ready()
        except BaseException:
            self.stop()
            raise

    def __exit__(self, *_):
        self.stop()

    def wait_until_ready(self):
        def announced():
            assert self.process.poll() is None, f"the server exited with {self.process.returncode}:\n{self.log}"
            return re.search(r"Serving .* at http://\S+:(\d+)", self.log)

        self.port = int(wait_until(announced, "the server is ready")[1])
        return self

    def stop(self):
        if self.process.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def exit_status(self):
        return self.process.wait(PATIENCE)

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    @property
    def log(self):
        return Path(self._log_file.name).read_text(errors="replace")

    @property
    def engine(self):
        return wait_until(psutil.Process(self.process.pid).children, "the engine's process exists")[0]

    def send(self, path, body=None, headers=None):
        """Send a request and return its connection, unread. A dict goes as JSON; without a body it is a GET."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)
        data = json.dumps(body) if isinstance(body, dict) else body
        headers = {"content-type": "application/json"} | (headers or {})
        connection.request("GET" if body is None else "POST", path, data, headers)
        return connection

    def request(self, path, body=None, headers=None):
        with contextlib.closing(self.send(path, body, headers)) as connection:
            return Reply.read(connection.getresponse())

    def ok(self, path, body=None):
        """The reply's JSON, or its events if it is a stream."""
        reply = self.request(path, body)
        assert reply.status == 200, reply.text
        return reply.events if reply.headers["content-type"] == "text/event-stream" else reply.json

    def metric(self, name, **labels):
        text = "".join(line for line in self.request("/metrics").text.splitlines(True) if line.startswith(name))
        samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
        return next(sample.value for sample in samples if (sample.name, sample.labels) == (name, labels))

    def wait_for_metric(self, name, value, **labels):
        wait_until(lambda: self.metric(name, **labels) == value, f"{name} is {value}")

    def wait_until_idle(self):
        """Nothing waits, nothing runs, and every page of the cache has returned."""
        for name in ("tgi_queue_size", "tgi_batch_current_size", "tgi_batch_current_max_tokens"):
            self.wait_for_metric(name, 0)

    def accepts_connections(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0
