"""Measure training from and into a bucket, through a proxy that delays each request.

python -m benchmarks.storage steps first mds kills [--port PORT] [--peer PYTHON]

`--port` is that of an S3 server on loopback, such as SeaweedFS, with the tests' dummy keys. Without it moto's is
started, which
copies a whole object for each range and is fit only for `kills`. `--peer` is a Python that has mosaicml-streaming.
"""

import argparse
import multiprocessing
import os
import random
import shutil
import subprocess
import tempfile
import time
from contextlib import contextmanager, nullcontext
from pathlib import Path

import fsspec
import numpy as np

import turnout
from benchmarks.stress import MESHES, compare_curves
from tests.support.commands import write_recipe
from tests.support.data import batches_of, opened, write_llmc, write_mds
from tests.support.forked import family, forked
from tests.support.processes import wait_until
from tests.support.store import Proxy, moto_server, store_environment
from turnout.base.locations import cache_folder
from turnout.launch.folder import RunFolder

DELAY, LENGTH, BATCH = 0.05, 2048, 32
SMALL = ["model={n_layers: 6, n_heads: 6, d_model: 384, d_mlp: 1024, seq_len: 256}", "train.global_batch=16"]
SHORT_LEASE = "tests.support.short_lease"
PEER = """
import sys, time
from streaming import StreamingDataLoader, StreamingDataset
began = time.perf_counter()
data = StreamingDataset(remote=sys.argv[1], local=sys.argv[2], shuffle=True, batch_size=32, num_canonical_nodes=1)
batches = StreamingDataLoader(data, batch_size=32, num_workers=int(sys.argv[3]))
tokens = sum(batch["tokens"].numel() for batch in batches)
print(tokens / (time.perf_counter() - began))
"""


def _serve(upstream, delay, answer):
    answer.send(Proxy(upstream, delay).server_port)
    answer.recv()


class Bench:
    def __init__(self, port, folder, peer):
        self.port, self.folder, self.peer, self.url = port, folder, peer, f"s3://bench-{os.urandom(4).hex()}"
        os.environ.update(store_environment(port), TURNOUT_CACHE=str(folder / "cache"))
        self.files = fsspec.filesystem("s3", endpoint_url=f"http://127.0.0.1:{port}", use_listings_cache=False)
        self.files.mkdir(self.url)

    @contextmanager
    def cold(self, delay=DELAY):
        """With an empty cache and a new client, behind a proxy in a process of its own."""
        shutil.rmtree(self.folder / "cache" / "pieces", ignore_errors=True)
        ours, theirs = multiprocessing.Pipe()
        (proxy := multiprocessing.Process(target=_serve, args=(self.port, delay, theirs))).start()
        os.environ.update(store_environment(ours.recv()))
        os.environ["S3_ENDPOINT_URL"] = os.environ["AWS_ENDPOINT_URL"]  # mosaicml-streaming's name for it.
        type(self.files).clear_instance_cache()
        try:
            yield
        finally:
            proxy.kill()

    def shards(self, name, count, tokens):
        (folder := self.folder / name).mkdir()
        for number in range(count):
            write_llmc(folder / f"{number:04}.bin", np.random.default_rng(number).integers(0, 256, tokens, np.uint16))
        return self.put(folder)

    def put(self, folder):
        self.files.put(str(folder), f"{self.url}/{folder.name}", recursive=True)
        return folder, f"{self.url}/{folder.name}"

    def steps(self):
        local, remote = self.shards("steps", 10, 20_000_000)
        for name, steps, shape in [("small", 12, SMALL), ("quickstart", 100, [])]:
            seconds = {local: 0.0, remote: 0.0}
            for data in (local, remote, remote, local):
                settings = f"data={{train: '{data}', val: [], val_fraction: null, cache_limit: 40MB}}"
                with self.cold(), tempfile.TemporaryDirectory() as run:
                    rest = f"train.steps={steps}", "model.vocab_size=256", "schedule.warmup_steps=1", f"run_dir={run}"
                    turnout.train("quickstart", settings, *shape, *rest, quiet=True)
                    seconds[data] += sum(line["step_seconds"] for line in RunFolder(Path(run)).read_metrics()[1:])
            print(f"{name}, 400 MB of data and a cache of 40 MB: {seconds[local] / seconds[remote]:.1%} of local")

    def first(self):
        for count in (3, 300):
            remote = self.shards(f"first-{count}", count, 2_000_000)[1]
            with self.cold():
                began = time.perf_counter()
                data = opened(remote, f"train.global_batch={BATCH}", seq_len=LENGTH, vocab_size=256)
                next(batches := batches_of(data, range(1, data.samples // BATCH)))
                print(f"The first batch of {count} shards of 4 MB: {time.perf_counter() - began:.2f} s")
                batches.close()

    def mds(self):
        shards = np.random.default_rng(0).integers(0, 50_000, (8, 16_000, LENGTH), np.uint16)
        rows = ([(row,) for row in shard] for shard in shards)
        columns = {"tokens": f"ndarray:uint16:{LENGTH}"}
        remote = self.put(write_mds(self.folder / "mds", rows, columns, fixed=["tokens"]))[1]
        for delay in (0, DELAY):
            with self.cold(delay):
                began = time.perf_counter()
                data = opened(remote, f"train.global_batch={BATCH}", seq_len=LENGTH, vocab_size=50_000)
                tokens = sum(batch.tokens.numel() for batch in batches_of(data, range(1, data.samples // BATCH + 1)))
                print(f"An epoch of 524 MB of MDS, with {1e3 * delay:.0f} ms a request, in million tokens a second:")
                print(f"    Turnout: {tokens / (time.perf_counter() - began) / 1e6:.1f}")
                for workers in (0, 2) if self.peer else ():
                    with tempfile.TemporaryDirectory() as cache:
                        ran = subprocess.run([self.peer, "-c", PEER, remote, cache, str(workers)], capture_output=True)
                    rate = "it failed" if ran.returncode else f"{float(ran.stdout) / 1e6:.1f}"
                    print(f"    mosaicml-streaming with {workers} workers: {rate}")

    def kills(self, count=50):
        settings = {"model": {"dropout": 0.1}, "optimizer": {"lr": 3e-4}, "checkpoint": {"every": 2, "keep": 1}}
        settings["eval"] = {"every": 3}
        recipe = write_recipe(self.folder, **settings, data={"val_fraction": 0.05}, train={"steps": 10**6})
        self.files.put(str(self.folder / "corpus.txt"), f"{self.url}/corpus.txt")
        run, log, chance, mesh = f"{self.url}/run", self.folder / "log", random.Random(0), None
        command = ["train", recipe, f"run_dir={run}", f"data.train={self.url}/corpus.txt"]

        def saved():
            manifests = self.files.glob(f"{run}/checkpoints/*/manifest.json")
            return max((int(Path(name).parent.name.removeprefix("step-")) for name in manifests), default=0)

        for _ in range(count):
            mesh, before = chance.choice([other for other in MESHES if other != mesh]), saved()
            with tempfile.TemporaryDirectory() as machine:
                Path(machine, "kernels").symlink_to(cache_folder("kernels"))  # They take seconds to build.
                empty = {"TURNOUT_CACHE": machine, "TMPDIR": machine}
                with forked(*command, *mesh.split(), log=log, env=empty, module=SHORT_LEASE) as process:
                    wait_until(lambda: time.sleep(0.05) or saved() > before or not process.is_alive())  # noqa: B023
                    time.sleep(chance.uniform(0, 0.3))
                    assert family(process), log.read_text()
        last = f"train.stop_at={saved() + 4}"
        with forked(*command, last, log=log, module=SHORT_LEASE) as process:
            process.join()
        assert process.exitcode == 0, log.read_text()
        turnout.train(recipe, last, quiet=True)
        self.files.get(run, str(self.folder / "copy"), recursive=True)
        errors = compare_curves(self.folder / "copy", self.folder / "run", exact=False)
        print(
            f"After {count} kills, the losses of {saved()} steps are within {errors['loss']:.1e} of an unbroken run's"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=["steps", "first", "mds", "kills"])
    parser.add_argument("--port", type=int)
    parser.add_argument("--peer", metavar="PYTHON")
    arguments = parser.parse_args()
    with (
        nullcontext(arguments.port) if arguments.port else moto_server() as port,
        tempfile.TemporaryDirectory() as name,
    ):
        bench = Bench(port, Path(name), arguments.peer)
        try:
            for part in arguments.parts:
                getattr(bench, part)()
        finally:
            bench.files.rm(bench.url, recursive=True)


if __name__ == "__main__":
    main()
