"""Starts `asp serve` on loopback, as a process of its own or on a thread of this one."""

import contextlib
import http.client
import json
import os
import re
import socket
import subprocess
import sys
import threading
import time

import openai
import uvicorn

from asp.server.app import create_app
from asp.server.settings import Settings


class Client:
    """Talks to a server through OpenAI's client, or through plain HTTP."""

    def __init__(self, port, key=None, process=None):
        self.port, self.key, self.process = port, key, process
        url = f"http://127.0.0.1:{port}/v1"
        http_client = openai.DefaultHttpxClient(trust_env=False)  # It must not use a proxy.
        self.openai = openai.OpenAI(
            base_url=url, api_key=key or "unused", max_retries=0, http_client=http_client
        )

    def start(self, path, body=None, headers=None):
        """Send a request, and return its connection. A body that is a dict is sent as JSON."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        usual = {"Content-Type": "application/json", "Authorization": f"Bearer {self.key}"}
        content = json.dumps(body) if isinstance(body, dict) else body
        connection.request(
            "GET" if body is None else "POST", path, content, usual | (headers or {})
        )
        return connection

    def send(self, path, body=None, headers=None):
        """Return the status and the content of the response."""
        with contextlib.closing(self.start(path, body, headers)) as connection:
            response = connection.getresponse()
            is_json, content = "json" in response.headers["Content-Type"], response.read()
            return response.status, json.loads(content) if is_json else content.decode()

    def metric(self, name):
        found = re.search(rf"^{re.escape(name)} (.*)", self.send("/metrics")[1], re.MULTILINE)
        return float(found[1]) if found else 0


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@contextlib.contextmanager
def server_process(*arguments, key=None):
    """Run the command. The client's `process` has its output, after the first line, on a pipe."""
    command = [sys.executable, "-m", "asp", "serve", *map(str, arguments), "--port", "0"]
    environment = os.environ | {"ASP_API_KEY": key or ""}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, env=environment, **pipes) as process:
        try:
            lines = []
            while "Serving" not in (line := process.stdout.readline()):
                assert line, "".join(lines)
                lines.append(line)
            yield Client(int(re.search(r"127\.0\.0\.1:(\d+)", line)[1]), key, process)
        finally:
            process.terminate()


@contextlib.contextmanager
def server_thread(path, key=None, max_queue=512, max_batch=16):
    app = create_app(Settings(path, "tiny", key, None, max_queue, max_batch))
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, lifespan="off", access_log=False))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        (thread := threading.Thread(target=server.run, args=([listener],))).start()
        try:
            yield Client(listener.getsockname()[1], key)
        finally:
            server.should_exit = True
            thread.join()
