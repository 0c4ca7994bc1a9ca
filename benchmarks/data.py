"""Measure the order of samples, opening, loading and tokenizing, each beside what it replaces.

python -m benchmarks.data order open load prepare memory

Where mosaicml-streaming is installed, `order` and `load` time it too. Files are read from the page cache.
`prepare` is meant for tokenizers 1.0. With 0.23, which is some 30 times slower, give it `--megabytes 10`.
"""

import argparse
import importlib.util
import itertools
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import tracemalloc
from functools import partial
from pathlib import Path

import numpy as np
import tokenizers
import torch

from tests.support.commands import TURNOUT
from tests.support.data import (
    batches_of,
    data_recipe,
    opened,
    write_datatrove,
    write_llmc,
    write_mds,
    write_megatron,
    write_table,
)
from turnout import prepare
from turnout.api import Sampling, World, load_tokenizer
from turnout.data.corpus import open_data
from turnout.data.record import BLOCK_TOKENS
from turnout_plugins.partitioners.builders import Reserved

LENGTH, BATCH, VOCABULARY = 2048, 32, 50_257
FORMATS = ("txt", "jsonl", "json", "csv", "tsv", "parquet", "arrow", "mds")
HAS_STREAMING = importlib.util.find_spec("streaming") is not None


def seconds(function, *arguments, **options):
    start = time.perf_counter()
    function(*arguments, **options)
    return time.perf_counter() - start


def traced_megabytes(function, *arguments):
    tracemalloc.start()
    function(*arguments)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def order(folder, options):
    """All 1,024 ids of a random step on 8 nodes of 8 ranks, from nothing."""

    def ours(samples, step):
        partitioner = Reserved(num_canonical_nodes=64).build(Sampling(samples, 1024, 17, True), World(8, 8), {})
        return partitioner.order(np.concatenate([partitioner.deal(step, rank) for rank in range(64)]))

    def streamings(samples):
        ids = get_partitions("relaxed", samples, 64, 8, 8, 1, 16, 0, 8)
        return get_shuffle("py1e", np.full(samples // 8192, 8192), 64, 17, 0, 2**18)[ids]

    steps = np.random.default_rng(0).integers(1, 10**8, 200).tolist()
    for samples in (2**23, 10**10):
        ours(samples, 1)
        times = [1e3 * seconds(ours, samples, step) for step in steps]
        memory = traced_megabytes(ours, samples, steps[0])
        print(
            f"order, {samples:,} samples: {statistics.median(times):.2f} ms, at worst {max(times):.2f}, {memory:.2f} MB"
        )
    if HAS_STREAMING:
        from streaming.base.partition import get_partitions
        from streaming.base.shuffle import get_shuffle

        took, memory = seconds(streamings, 2**23), traced_megabytes(streamings, 2**23)
        print(f"order, {2**23:,} samples, mosaicml-streaming: {1e3 * took:,.0f} ms, {memory:,.0f} MB")


def open_huge(folder, options):
    """From a recipe to checked and fingerprinted data, and on to its first shuffled batch."""
    with (folder / "huge.bin").open("wb") as file:
        file.truncate(10**11)
    recipe, start = data_recipe(folder / "huge.bin", f"train.global_batch={BATCH}"), time.perf_counter()
    data = open_data(recipe, seq_len=LENGTH, vocab_size=VOCABULARY)
    took = time.perf_counter() - start
    batches = batches_of(data, range(1, 2))
    first = seconds(next, batches)
    print(f"open, a sparse file of 100 GB: {took:.3f} s, and {first:.3f} s more to a batch")
    (whole,) = data.record()["hashes"].values()
    rate = len(whole["blocks"]) * BLOCK_TOKENS * 2 / (time.perf_counter() - start)
    print(f"open, hashing it whole in the background: {rate / 1e6:,.0f} MB/s")
    batches.close()


def load(folder, options):
    """Shuffled batches as fast as one rank can take them."""
    ids = np.minimum(np.random.default_rng(0).zipf(1.2, 2**22), VOCABULARY - 1)
    ids = np.concatenate([np.roll(ids, shift).astype(np.uint16) for shift in range(16)])
    steps = len(ids) // LENGTH // BATCH

    def report(name, took, note=""):
        print(f"load, {name}: {steps * BATCH * LENGTH / took / 1e6:,.1f} million tokens/s{note}")

    def ours(name, path, *overrides):
        start = time.perf_counter()
        data = opened(path, f"train.global_batch={BATCH}", *overrides, seq_len=LENGTH, vocab_size=VOCABULARY)
        opening = time.perf_counter() - start
        took = seconds(lambda: sum(map(len, batches_of(data, range(1, steps + 1)))))
        report(name, took, f", or {len(ids) / (took + opening) / 1e6:,.1f} with its first opening")

    def by_hand():
        tokens = np.memmap(folder / "ids.bin", np.uint16, "r")
        for starts in np.random.default_rng(0).integers(0, len(tokens) - LENGTH - 1, (steps, BATCH)):
            rows = torch.from_numpy(np.stack([tokens[start : start + LENGTH + 1] for start in starts]).astype(np.int64))
            rows[:, :-1].contiguous(), rows[:, 1:].contiguous()

    def streamings(path):
        from streaming import StreamingDataset

        rows = iter(StreamingDataset(local=str(path), batch_size=BATCH, shuffle=True))
        for _ in range(steps):
            torch.from_numpy(np.stack([row["tokens"] for row in itertools.islice(rows, BATCH)])).long()

    ids.tofile(folder / "ids.bin")
    ours("one .bin", folder / "ids.bin")
    report("one .bin, a loop over numpy.memmap that checks nothing", seconds(by_hand))
    ours("one .bin, documents masked", folder / "ids.bin", "data.mask_documents=true", "data.end_of_document=90")
    for number, shard in enumerate(np.split(ids, 64)):
        write_llmc(folder / f"shard_{number:02}.bin", shard)
    ours("64 llm.c shards", folder / "shard_*.bin")
    rows = ids.reshape(-1, LENGTH)
    ours("Megatron", write_megatron(folder / "megatron", [[row] for row in rows]))
    ours("Megatron, documents masked by its index", folder / "megatron", "data.mask_documents=true")
    ours("datatrove", write_datatrove(folder / "00000_shuffled.ds", rows))
    ours("Parquet with a column of ids", write_table(folder / "ids.parquet", {"input_ids": list(rows)}))
    shards = [[(row,) for row in shard] for shard in ids.astype(np.int32).reshape(8, -1, LENGTH)]
    for name, compress in (("MDS", False), ("zstd MDS", True)):
        ours(name, write_mds(folder / name, shards, {"tokens": "ndarray:int32"}, compress=compress))
        if HAS_STREAMING:
            report(f"{name}, mosaicml-streaming", seconds(streamings, folder / name))


def documents(options, megabytes):
    """The given text files, or else the Python sources of this environment, cut into documents."""
    files = options.text or sorted(Path(torch.__file__).parents[1].rglob("*.py"))
    np.random.default_rng(0).shuffle(files)
    size = 0
    for file in itertools.cycle(files):
        text = file.read_text("utf-8", errors="ignore")
        for start in range(0, len(text), options.characters):
            yield (document := text[start : start + options.characters])
            if (size := size + len(document.encode())) >= megabytes * 1e6:
                return


def write_corpus(folder, name, texts):
    """The documents in one of FORMATS."""
    path = folder / f"corpus.{name}"
    if name == "txt":
        with path.open("w", encoding="utf-8") as file:
            file.writelines(texts)
    elif name == "mds":
        shards = itertools.batched(((text.encode(),) for text in texts), 2**26 // len(texts[0]))
        write_mds(path, shards, {"text": "str"})
    else:
        write_table(path, {"id": range(len(texts)), "text": texts})
    return path


def tokenize(folder, options):
    """From a file to a finished folder, beside the library alone on strings already in memory."""
    texts = list(documents(options, options.megabytes))
    # Neither side is timed while it fetches and parses the tokenizer.
    load_tokenizer(options.tokenizer).save(saved := folder / "tokenizer")
    library = tokenizers.Tokenizer.from_str(load_tokenizer(saved).definition)
    encode = library.compile().encode_batch if hasattr(library, "compile") else library.encode_batch_fast

    def alone():
        # A string keeps its UTF-8 once the library has asked for it, so each round gets new ones.
        strings = [text.encode().decode() for text in texts]
        return timed(
            lambda: sum(len(encode(some, add_special_tokens=False)) for some in itertools.batched(strings, 1000))
        )

    def ours(path, tokenizer):
        # An empty cache has no hash of the input.
        for name in ("out", "cache"):
            shutil.rmtree(folder / name, ignore_errors=True)
        return timed(lambda: prepare(path, folder / "out", tokenizer=tokenizer))

    def timed(run):
        processor = time.process_time()
        return seconds(run), time.process_time() - processor

    contenders = {f"tokenizers {tokenizers.__version__} alone": alone}
    for name in options.formats:
        path = write_corpus(folder, name, texts)
        contenders[f"{name}, {options.tokenizer}"] = partial(ours, path, str(saved))
        contenders[f"{name}, bytes"] = partial(ours, path, "bytes")
    os.sync()
    medians = np.median([[run() for run in contenders.values()] for _ in range(options.rounds)], axis=0)
    for name, (took, processor) in zip(contenders, medians, strict=True):
        print(
            f"prepare, {name}: {options.megabytes / took:,.1f} MB/s, {medians[0, 0] / took:.0%} of the library's rate, "
            f"{1e3 * processor / options.megabytes:.1f} ms of processor time a MB"
        )


def memory(folder, options):
    """The peak resident memory of `turnout prepare`."""
    # A child's peak counts its parent's memory at the fork, so a small process in between starts it.
    between = "import resource as r, subprocess as s, sys; s.run(sys.argv[1:], check=True); "
    between += "print(r.getrusage(r.RUSAGE_CHILDREN).ru_maxrss)"
    for megabytes in options.sizes:
        texts = list(documents(options, megabytes))
        for name in options.formats:
            with tempfile.TemporaryDirectory(dir=folder) as scratch:
                path = write_corpus(Path(scratch), name, texts)
                command = [*TURNOUT, "prepare", path, "--out", f"{scratch}/out", "--tokenizer", options.tokenizer]
                peak = int(subprocess.check_output([sys.executable, "-c", between, *command]).split()[-1])
            peak /= 1e6 if sys.platform == "darwin" else 1e6 / 1024
            print(f"memory, {megabytes:,} MB of text as {name}: {peak:,.0f} MB")


PARTS = {"order": order, "open": open_huge, "load": load, "prepare": tokenize, "memory": memory}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=PARTS)
    parser.add_argument("--tokenizer", default="openai-community/gpt2")
    parser.add_argument("--text", type=Path, nargs="+", help="text files to tokenize")
    parser.add_argument("--megabytes", type=float, default=200, help="how much text `prepare` times")
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS, help="for `prepare` and `memory`")
    parser.add_argument("--rounds", type=int, default=3, help="how often it does so, in turn")
    parser.add_argument("--sizes", type=int, nargs="+", default=[100, 1000], help="megabytes of text for `memory`")
    parser.add_argument("--characters", type=int, default=4000, help="the length of a document")
    options = parser.parse_args()
    for part in options.parts:
        with tempfile.TemporaryDirectory() as folder:
            os.environ["TURNOUT_CACHE"] = str(Path(folder) / "cache")
            PARTS[part](Path(folder), options)


if __name__ == "__main__":
    main()
