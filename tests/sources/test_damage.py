"""Random damage to each format gives tokens or a `UserError`, and nothing else. TURNOUT_FUZZ sets the tries."""

import gzip
import os
from pathlib import Path

import numpy as np
import pytest
from compression import zstd

from tests.support.data import (
    batches_of,
    data_recipe,
    prose,
    write_datatrove,
    write_jsonl,
    write_llmc,
    write_mds,
    write_megatron,
    write_npy,
    write_table,
)
from turnout import UserError, prepare
from turnout.data.corpus import open_data

IDS = np.arange(60) % 50
TEXTS = [prose(5, seed) for seed in range(6)]


def mds(folder, encoding, **options):
    rows = [(b"name", row) for row in np.split(IDS, [7, 30])]
    return write_mds(folder, [rows[:2], rows[2:]], {"name": "str", "tokens": encoding}, **options)


def packed(path, compress):
    path.write_bytes(compress(write_jsonl(path, TEXTS).read_bytes()))


FORMATS = {
    "npy": lambda folder: write_npy(folder / "a.npy", IDS),
    "llm.c": lambda folder: write_llmc(folder / "a.bin", IDS),
    "mds": lambda folder: mds(folder, "ndarray"),
    "mds with a fixed column": lambda folder: mds(folder, "ndarray:int64", fixed=["name"]),
    "mds in zstd": lambda folder: mds(folder, "bytes", compress=True),
    "mds of text": lambda folder: write_mds(folder, [[(text.encode(),) for text in TEXTS]], {"text": "str"}),
    "megatron": lambda folder: write_megatron(folder / "a", [[row] for row in np.split(IDS, [7, 30])]),
    "datatrove": lambda folder: write_datatrove(folder / "a.ds", np.split(IDS, [7, 30])),
    "json": lambda folder: write_table(folder / "a.json", {"text": TEXTS}),
    "csv": lambda folder: write_table(folder / "a.csv", {"text": TEXTS}),
    "arrow": lambda folder: write_table(folder / "a.arrow", {"text": TEXTS}),
    "arrow of ids": lambda folder: write_table(folder / "a.arrow", {"input_ids": [IDS.tolist()] * 3}),
    "prepared": lambda folder: prepare([write_jsonl(folder.with_name("a.jsonl"), TEXTS)], folder),
    "jsonl": lambda folder: write_jsonl(folder / "a.jsonl", TEXTS),
    "jsonl.gz": lambda folder: packed(folder / "a.jsonl.gz", gzip.compress),
    "jsonl.zst": lambda folder: packed(folder / "a.jsonl.zst", zstd.compress),
    "parquet": lambda folder: write_table(folder / "a.parquet", {"text": TEXTS}),
}


def damage(data, random):
    # Headers are at the start, so that is hit more often.
    at = int(len(data) * random.random() ** 2)
    insert = [random.bytes(1), random.bytes(4), b"\xff" * 4, b"\0" * 4, b"9", b"-", b""][random.integers(7)]
    resume = [at + len(insert), at + len(insert), at + 1, len(data)][random.integers(4)]
    return data[:at] + insert + data[resume:]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("name", FORMATS)
def test_damaged_files_give_only_clear_errors(tmp_path, name):
    folder = tmp_path / "data"
    folder.mkdir()
    FORMATS[name](folder)
    files = {path: path.read_bytes() for path in sorted(folder.iterdir())}
    recipe = data_recipe(folder, "data.mask_documents=true", "data.end_of_document=0")
    random, refused = np.random.default_rng(0), 0
    for _ in range(int(os.environ.get("TURNOUT_FUZZ", 40))):
        path = Path(random.choice(list(files)))
        path.write_bytes(damage(files[path], random))
        try:
            for batch in batches_of(open_data(recipe, seq_len=4, vocab_size=256), range(1, 4)):
                assert 0 <= batch.labels.min() <= batch.labels.max() < 256
                assert ((batch.starts >= 0) & (batch.starts <= batch.positions)).all()
        except UserError as error:
            assert str(folder) in str(error)
            refused += 1
        path.write_bytes(files[path])
    assert refused >= 5
