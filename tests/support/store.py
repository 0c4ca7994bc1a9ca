"""A real S3 server on loopback, and a proxy before it that adds delays and faults."""

import http.client
import os
import socket
import subprocess
import sys
import threading
import time
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import fsspec

from tests.support.processes import wait_until

SECRET = "dummy-secret-key"


def store_environment(port):
    """Under it, S3's clients have dummy keys and reach that port alone."""
    return {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": "/dev/null",
        "AWS_SHARED_CREDENTIALS_FILE": "/dev/null",
        "NO_PROXY": "127.0.0.1",
    }


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def is_listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def moto_server():
    """Gives its port."""
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port := free_port())]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            wait_until(lambda: is_listening(port))
            yield port
        finally:
            server.kill()


@dataclass
class Request:
    method: str
    path: str
    sent: int = 0
    """The bytes of the answer's body."""


class Proxy(ThreadingHTTPServer):
    """`fault(request)` gives a status to answer with, or one of these, or nothing.

    `drop` hangs up, `cut` does so halfway through the answer, `lose` does so once the server has acted, and
    `unconditional` takes the conditions off the request.
    """

    request_queue_size = 256

    def __init__(self, upstream, delay=0.0):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream, self.delay = upstream, delay
        self.reset()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def reset(self):
        self.fault, self.requests = lambda request: None, []

    def fetched(self, part):
        """Bytes, from the paths that hold `part`."""
        return sum(request.sent for request in self.requests if part in request.path.partition("?")[0])

    def handle_error(self, *_):
        """Clients are killed in the middle of requests."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def forward(self):
        body = self.rfile.read(length := int(self.headers.get("Content-Length", 0)))
        self.server.requests.append(request := Request(self.command, self.path))
        fault = self.server.fault(request) if len(body) == length else "drop"
        self.close_connection = fault in ("drop", "cut", "lose")
        time.sleep(self.server.delay)
        if isinstance(fault, int):
            code = {403: "AccessDenied", 503: "SlowDown"}.get(fault, "InternalError")
            self.answer(fault, [], f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode())
        elif fault != "drop":
            left_out = ("Expect", "If-None-Match") if fault == "unconditional" else ("Expect",)
            with closing(http.client.HTTPConnection("127.0.0.1", self.server.upstream)) as upstream:
                headers = {name: value for name, value in self.headers.items() if name not in left_out}
                upstream.request(self.command, self.path, body, headers)
                content = (response := upstream.getresponse()).read()
            request.sent = len(content)
            if fault != "lose":
                self.answer(response.status, response.getheaders(), content, cut=fault == "cut")

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward

    def answer(self, status, headers, content, cut=False):
        self.send_response_only(status)
        kept = {
            name.title(): value for name, value in headers if name.lower() not in ("connection", "transfer-encoding")
        }
        for name, value in ({"Content-Length": len(content)} | kept).items():
            self.send_header(name, value)
        self.end_headers()
        with suppress(OSError):
            self.wfile.write(b"" if self.command == "HEAD" else content[: len(content) // 2] if cut else content)

    def log_message(self, *_):
        pass


class Bucket:
    def __init__(self, proxy):
        self.name, self.proxy = f"bucket-{os.urandom(4).hex()}", proxy
        self.files = fsspec.filesystem(
            "s3", endpoint_url=f"http://127.0.0.1:{proxy.upstream}", use_listings_cache=False
        )
        self.files.mkdir(self.name)

    def __truediv__(self, key):
        return f"s3://{self.name}/{key}"

    def put(self, path):
        """Copy a file or a folder here, and return its URL."""
        self.files.put(str(path), self / path.name, recursive=path.is_dir())
        return self / path.name

    def keys(self, under):
        return sorted(key.removeprefix(f"{self.name}/{under}/") for key in self.files.find(self / under))
