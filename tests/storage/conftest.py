import os
from pathlib import Path

import fsspec
import pytest

from tests.support.store import Proxy, moto_server, store_environment


class Bucket:
    def __init__(self, proxy):
        self.name, self.proxy = f"bucket-{os.urandom(4).hex()}", proxy
        self.files = fsspec.filesystem(
            "s3", endpoint_url=f"http://127.0.0.1:{proxy.upstream}", use_listings_cache=False
        )
        self.files.mkdir(self.name)

    def __truediv__(self, key):
        return f"s3://{self.name}/{key}"

    def put(self, path: Path):
        """Copy a file or a folder here, and return its URL."""
        self.files.put(str(path), self / path.name, recursive=path.is_dir())
        return self / path.name

    def keys(self, under):
        return sorted(key.removeprefix(f"{self.name}/{under}/") for key in self.files.find(self / under))


@pytest.fixture(scope="session")
def proxy():
    """Before moto's server, or before one that already listens on the loopback port in `TURNOUT_TEST_S3_PORT`."""
    with moto_server() as port:
        yield (server := Proxy(int(os.environ.get("TURNOUT_TEST_S3_PORT", port))))
        server.shutdown()
        server.server_close()


@pytest.fixture
def bucket(proxy, monkeypatch, tmp_path):
    for name, value in store_environment(proxy.server_port).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("TURNOUT_CACHE", str(tmp_path / "cache"))
    proxy.reset()
    return Bucket(proxy)
