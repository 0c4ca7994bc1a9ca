"""Small corpora in every format, tokenizers of every family, and short ways to open them."""

import csv
import json
import os
import struct
from functools import cache
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import tokenizers
import torch
from compression import zstd
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers

from turnout.base.hardware import World
from turnout.data.corpus import open_data
from turnout.data.loader import training_batches
from turnout.recipe.recipe import load_recipe

CPU = torch.device("cpu")
WORDS = [
    "the",
    "train",
    "turnout",
    "café",
    "naïve",
    "線路",
    "поезд",
    "🚂",
    "don't",
    "1984",
    "(yes)",
    "stops.\n",
    "\n\n",
    " ",
]


def prose(words, seed=0):
    return " ".join(np.random.default_rng(seed).choice(WORDS, words))


@cache
def _train_tokenizer(family, seed):
    """Version 1.0 of the library has no trainers, and the benchmarks import this module under it."""
    specials = ["<unk>", "<|endoftext|>"]
    if family == "byte_level":
        tokenizer = Tokenizer(models.BPE())
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        trainer = tokenizers.trainers.BpeTrainer(vocab_size=320, special_tokens=specials, initial_alphabet=alphabet)
    elif family == "sentencepiece":
        # As Llama 2's: no pre-tokenizer, so merges cross spaces, and a marker that only the start of a text gets.
        tokenizer = Tokenizer(models.BPE(unk_token="<unk>"))
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.Fuse(), decoders.Strip(" ", 1)])
        trainer = tokenizers.trainers.BpeTrainer(vocab_size=140, special_tokens=specials)
    else:
        tokenizer = Tokenizer(models.WordPiece(unk_token="<unk>"))
        tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Whitespace(), decoders.WordPiece()
        trainer = tokenizers.trainers.WordPieceTrainer(vocab_size=90, special_tokens=specials[:1])
    trainer.show_progress = False
    tokenizer.train_from_iterator([prose(300, seed)], trainer)
    return tokenizer.to_str()


def write_tokenizer(path, family="byte_level", seed=0):
    """Write a small tokenizer.json, and return the library's own object for it."""
    Path(path).write_text(_train_tokenizer(family, seed), encoding="utf-8")
    return Tokenizer.from_file(str(path))


def write_jsonl(path, texts):
    Path(path).write_text("".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in texts), "utf-8")
    return path


def write_table(path, columns):
    """Write some columns in the format that the suffix names, with pyarrow or the standard library."""
    rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    if path.suffix in (".json", ".jsonl"):
        path.write_text(json.dumps(rows, indent=2) if path.suffix == ".json" else "\n".join(map(json.dumps, rows)))
    elif path.suffix in (".csv", ".tsv"):
        with path.open("w", encoding="utf-8", newline="") as file:
            table = csv.DictWriter(file, list(columns), delimiter="," if path.suffix == ".csv" else "\t")
            table.writeheader()
            table.writerows(rows)
    elif path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.table(columns), path, row_group_size=1000)
    else:
        table = pyarrow.table(columns)
        with (pyarrow.ipc.new_stream if path.suffix == ".arrow" else pyarrow.ipc.new_file)(path, table.schema) as out:
            out.write_table(table, max_chunksize=1000)
    return path


def write_npy(path, ids, dtype="int32"):
    np.save(path, np.asarray(ids, dtype))
    return path


def write_llmc(path, ids, magic=20240520, version=1, dtype="<u2"):
    header = struct.pack("<3i", magic, version, len(ids)).ljust(1024, b"\0")
    Path(path).write_bytes(header + np.asarray(ids, dtype).tobytes())
    return path


def write_megatron(prefix, documents, dtype="uint16"):
    """Write a .bin and its .idx. Each document is a list of sequences of ids."""
    sequences = [np.asarray(ids, dtype) for document in documents for ids in document]
    firsts = np.cumsum([0, *map(len, documents)], dtype="<i8")
    offsets = np.cumsum([0, *(ids.nbytes for ids in sequences[:-1])], dtype="<i8")
    header = struct.pack("<9sQBQQ", b"MMIDIDX", 1, {"uint16": 8, "int32": 4}[dtype], len(sequences), len(firsts))
    lengths = np.array(list(map(len, sequences)), "<i4")
    Path(f"{prefix}.idx").write_bytes(header + lengths.tobytes() + offsets.tobytes() + firsts.tobytes())
    np.concatenate(sequences).tofile(f"{prefix}.bin")
    return Path(f"{prefix}.bin")


def write_datatrove(path, documents, width=2):
    np.concatenate(documents).astype(f"<u{width}").tofile(path)
    (ends := np.cumsum(list(map(len, documents)), dtype="<u8")).tofile(f"{path}.index")
    Path(f"{path}.metadata").write_text(f"gpt2|{width}\n{ends[-1]}\n{ends[-1]} T")
    return path


def change_in_place(path, offset):
    """Flip one bit of a file, and set its modification time back."""
    before = path.stat()
    with path.open("r+b") as file:
        os.pwrite(file.fileno(), bytes([os.pread(file.fileno(), 1, offset)[0] ^ 1]), offset)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def _mds_cell(value, encoding):
    if not encoding.startswith("ndarray"):
        return bytes(value)
    given = encoding.split(":")[1:]
    dtype = [] if given else [value.itemsize * 8 + "uif".index(value.dtype.kind)]
    lengths = np.array(value.shape, np.min_scalar_type(max(value.shape)))
    shape = bytes([value.ndim * 4 + lengths.itemsize // 2]) + lengths.tobytes()
    return bytes(dtype) + (shape if len(given) < 2 else b"") + value.tobytes()


def write_mds(folder, shards, encodings, *, fixed=(), compress=False):
    """Write an MDS folder. Each shard is a list of rows, and each row has a value for each of `encodings`."""
    folder.mkdir(parents=True, exist_ok=True)
    entries = []
    for number, rows in enumerate(shards):
        table = [[_mds_cell(*pair) for pair in zip(row, encodings.values(), strict=True)] for row in rows]
        sizes = [len(cell) if name in fixed else None for name, cell in zip(encodings, table[0], strict=True)]
        bodies = []
        for cells in table:
            stated = [len(cell) for cell, size in zip(cells, sizes, strict=True) if size is None]
            bodies.append(np.array(stated, "<u4").tobytes() + b"".join(cells))
        entry = {"format": "mds", "version": 2, "compression": "zstd:1" if compress else None, "column_sizes": sizes}
        entry |= {"column_names": list(encodings), "column_encodings": list(encodings.values())}
        config = json.dumps(entry).encode()
        offsets = np.cumsum([4 * (len(rows) + 2) + len(config), *map(len, bodies)])
        data = np.array([len(rows), *offsets], "<u4").tobytes() + config + b"".join(bodies)
        stored = {"basename": f"shard.{number:05}.mds", "bytes": len(data), "hashes": {}}
        entry |= {"samples": len(rows), "raw_data": stored, "zip_data": None, "hashes": [], "size_limit": 2**26}
        if compress:
            data = zstd.compress(data, 1)
            entry["zip_data"] = stored = {"basename": stored["basename"] + ".zstd", "bytes": len(data), "hashes": {}}
        (folder / stored["basename"]).write_bytes(data)
        entries.append(entry)
    (folder / "index.json").write_text(json.dumps({"version": 2, "shards": entries}))
    return folder


def data_recipe(train, *overrides):
    """The base recipe on this data: a path, or a mapping or list as a recipe would have it."""
    return load_recipe("base", [f"data.train={json.dumps(train, default=str, ensure_ascii=False)}", *overrides])


def opened(train, *overrides, seq_len=4, **arguments):
    return open_data(data_recipe(train, *overrides), seq_len=seq_len, **arguments)


def all_tokens(train, *overrides, **arguments):
    """The whole stream that the first training source gives."""
    stream = opened(train, *overrides, seq_len=1, **arguments).train[0].stream
    return stream.read(0, stream.length).tolist()


def batches_of(data, steps, ranks=None, state=None, device=CPU):
    ranks = ranks or World()
    partitioner = data.partitioner(ranks, state or {})
    with training_batches(data, partitioner, ranks=ranks, steps=steps, seed=3, dropout=True, device=device) as some:
        yield from some
