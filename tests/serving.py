"""Servers for the tests to talk to, all on loopback."""

import asyncio
import json
import os
import socket
import subprocess
import sys
import threading
import time
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from unittest import mock

import openai
from prometheus_client.parser import text_string_to_metric_families

from llamapy.server import process

LOOPBACK = "127.0.0.1"
HI = [{"role": "user", "content": "Hi"}]


class Remote:
    def __init__(self, port, key=None):
        self.port, self.key = port, key

    def client(self, strict=True):
        """A strict one validates every response against its typed models."""
        url = f"http://{LOOPBACK}:{self.port}/v1"
        return openai.OpenAI(
            base_url=url,
            api_key=self.key or "none",
            max_retries=0,
            timeout=120,
            _strict_response_validation=strict,
        )

    def begin(self, path, body=None, stalled=False, **headers):
        """Sends a request, and leaves its response unread.

        The system goes on taking in some 100 kB of it, which looks like slow reading. Not if `stalled`.
        """
        connection = HTTPConnection(LOOPBACK, self.port, timeout=120)
        if stalled:
            connection.sock = socket.socket()
            connection.sock.settimeout(connection.timeout)
            connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            connection.sock.connect((LOOPBACK, self.port))
        headers = ({"Authorization": f"Bearer {self.key}"} if self.key else {}) | headers
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, data, headers)
        return connection

    def ask(self, path, body=None, **headers):
        with closing(self.begin(path, body, **headers)) as connection:
            response = connection.getresponse()
            return response.status, json.load(response)

    def metrics(self):
        with closing(self.begin("/metrics")) as connection:
            families = text_string_to_metric_families(connection.getresponse().read().decode())
        samples = [sample for family in families for sample in family.samples]
        return {" ".join([s.name.removeprefix("llamapy_"), *s.labels.values()]): s.value for s in samples}

    def await_metrics(self, **wanted):
        until(lambda: wanted.items() <= self.metrics().items())

    def await_rest(self):
        self.await_metrics(running_choices=0, waiting_choices=0, kv_pages_used=0)


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)


@contextmanager
def served(model, key=None, hosts=(), origins=(), queue=256):
    """In this process, so that a test can look inside."""
    listener, access = process.listen(LOOPBACK, 0, key, hosts, origins)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)  # so that a slow reader soon blocks writes
    port, made, make = listener.getsockname()[1], [], process._Server
    with mock.patch.object(process, "_Server", lambda *arguments: made.append(make(*arguments)) or made[0]):
        serving = process.serve(model, "tiny", listener, access, queue, 0)
        (thread := threading.Thread(target=asyncio.run, args=[serving], daemon=True)).start()
        until(lambda: made and made[0].started)
    try:
        yield Remote(port, key)
    finally:
        made[0].handle_exit(0, None)
        thread.join(60)
        assert not thread.is_alive()


@contextmanager
def launched(*arguments, key=None):
    """`llamapy serve`. Its `process` has the rest of standard error unread."""
    command = [sys.executable, "-m", "llamapy", "serve", "--port", "0", *map(str, arguments)]
    environment = os.environ | ({"LLAMAPY_API_KEY": key} if key else {})
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, env=environment
    ) as child:
        try:
            address = next(line for line in child.stderr if line.startswith("serving at"))
            remote = Remote(int(address.rpartition(":")[2].partition("/")[0]), key)
            remote.process = child
            yield remote
        finally:
            child.kill()


class Gate:
    """Holds the engine at the start of each forward pass, until the test lets it through."""

    def __init__(self, model):
        self._runner, self._forward = model.engine.runner, model.engine.runner.forward
        self._passes, self.steps = threading.Semaphore(0), []  # how many sequences each has

    def __enter__(self):
        def held(chunks):
            self.steps.append(len(chunks))
            self._passes.acquire()
            return self._forward(chunks)

        self._runner.forward = held
        return self

    def allow(self, steps=1):
        self._passes.release(steps)

    def __exit__(self, *_):
        self._runner.forward = self._forward
        self.allow()
