import json

import numpy as np
import pytest
import torch

import turnout
from tests.support import chats
from tests.support.commands import read_metrics
from tests.support.data import (
    batches_of,
    opened,
    prose,
    write_datatrove,
    write_jsonl,
    write_llmc,
    write_mds,
    write_megatron,
    write_npy,
    write_table,
)
from turnout import UserError
from turnout.base.hardware import World
from turnout.base.storage import any_path
from turnout.data import foresight

VOCABULARY = "model.vocab_size=256"


def ids(count, seed=0):
    return np.random.default_rng(seed).integers(0, 256, count).astype(np.uint16)


def mds(folder, tokens, shards=3, **options):
    rows = [[(row,) for row in shard] for shard in tokens.reshape(shards, -1, 100)]
    return write_mds(folder, rows, {"tokens": "ndarray:uint16"}, **options)


WRITERS = {
    "npy": lambda folder, tokens: [write_npy(folder / f"{n}.npy", part) for n, part in enumerate(np.split(tokens, 3))],
    "llmc": lambda folder, tokens: write_llmc(folder / "a.bin", tokens),
    "megatron": lambda folder, tokens: write_megatron(folder / "a", tokens.reshape(-1, 1, 1000)),
    "datatrove": lambda folder, tokens: write_datatrove(folder / "a.ds", tokens.reshape(-1, 1000)),
    "mds": mds,
    "zstd": lambda folder, tokens: mds(folder, tokens, compress=True),
    "prepared": lambda folder, tokens: turnout.prepare(write_npy(folder.parent / "a.npy", tokens), folder),
    "jsonl": lambda folder, _: write_jsonl(folder / "a.jsonl", [prose(40, seed) for seed in range(50)]),
    "parquet": lambda folder, _: write_table(folder / "a.parquet", {"text": [prose(40, seed) for seed in range(50)]}),
}


def inputs(train, *overrides, steps=range(1, 9), seq_len=64, **arguments):
    data = opened(train, *overrides, seq_len=seq_len, vocab_size=257)
    return torch.stack([batch.tokens for batch in batches_of(data, steps, **arguments)])


def cached(tmp_path):
    return sum(piece.stat().st_size for piece in (tmp_path / "cache" / "pieces").glob("*"))


@pytest.mark.parametrize("form", WRITERS)
def test_a_copy_in_a_bucket_gives_the_same_batches(bucket, tmp_path, form):
    (folder := tmp_path / "data").mkdir()
    WRITERS[form](folder, ids(600_000))
    assert torch.equal(inputs(bucket.put(folder)), inputs(folder))


def test_conversations_train_as_they_do_from_a_file(bucket, recipe, tmp_path):
    chats.save_chat_tokenizer(tmp_path / "tokenizer")
    chats.write_chats(file := tmp_path / "chats.jsonl", chats.conversations(60))
    settings = "model.seq_len=64", "train.steps=3", f"data.tokenizer={tmp_path / 'tokenizer'}"
    turnout.prepare(bucket.put(file), bucket / "chats", tokenizer=bucket.put(tmp_path / "tokenizer"))
    turnout.train(recipe, *settings, f"data.train={file}", quiet=True)
    turnout.train(recipe, *settings, f"data.train={bucket / 'chats'}", f"run_dir={tmp_path / 'other'}", quiet=True)
    assert read_metrics(tmp_path / "other") == read_metrics(tmp_path / "run")


def test_a_run_moves_between_local_and_remote_copies(bucket, recipe, tmp_path):
    file = write_npy(tmp_path / "ids.npy", ids(600_000))
    settings = recipe, VOCABULARY, "data.val_fraction=0.001"
    turnout.train(*settings, f"data.train={file}", f"run_dir={tmp_path / 'unbroken'}", quiet=True)
    for stop, data in [(2, bucket.put(file)), (5, file), (8, bucket / "*.npy")]:
        turnout.train(*settings, f"data.train={data}", f"train.stop_at={stop}", quiet=True)
    assert read_metrics(tmp_path / "run") == read_metrics(tmp_path / "unbroken")


def test_an_object_that_was_written_between_launches_is_refused(bucket, recipe, tmp_path):
    url = bucket.put(write_npy(tmp_path / "ids.npy", tokens := ids(600_000)))
    turnout.train(recipe, VOCABULARY, f"data.train={url}", "train.stop_at=2", quiet=True)
    tokens[123_457] ^= 1
    bucket.put(write_npy(tmp_path / "ids.npy", tokens))
    with pytest.raises(UserError, match=r"data\.train: its content differs"):
        turnout.train(recipe, VOCABULARY, f"data.train={url}", quiet=True)


def test_an_object_that_changes_under_a_run_is_noticed(bucket, tmp_path):
    data = opened(bucket.put(write_npy(tmp_path / "ids.npy", ids(600_000))), seq_len=64, vocab_size=256)
    bucket.put(write_npy(tmp_path / "ids.npy", ids(600_000, seed=1)))
    with pytest.raises(UserError, match=r"ids\.npy changed while it was being read"):
        list(batches_of(data, range(1, 3)))


@pytest.mark.parametrize("form", ["npy", "mds", "prepared"])
def test_the_first_step_after_a_resume_fetches_little_of_the_data(bucket, tmp_path, form):
    (folder := tmp_path / "data").mkdir()
    WRITERS[form](folder, ids(6_000_000))
    assert torch.equal(inputs(bucket.put(folder), steps=range(900, 901)), inputs(folder, steps=range(900, 901)))
    assert bucket.proxy.fetched("/data/") < 2_000_000


@pytest.mark.parametrize("place", ["bucket", "zstd"])
def test_the_cache_stays_under_its_limit_for_an_epoch(bucket, tmp_path, place):
    tokens, limit = ids(6_000_000), 2**22
    plain = write_npy(tmp_path / "ids.npy", tokens, "uint16")
    train = bucket.put(plain) if place == "bucket" else mds(tmp_path / "mds", tokens, 20, compress=True)
    settings, steps = ("data.shuffle=false", "train.global_batch=64"), range(1, 90)
    expected = batches_of(opened(plain, *settings, seq_len=1000, vocab_size=256), steps)
    data = opened(train, *settings, f"data.cache_limit={limit}", seq_len=1000, vocab_size=256)
    for batch, same in zip(batches_of(data, steps), expected, strict=True):
        assert torch.equal(batch.tokens, same.tokens)
    assert 0 < cached(tmp_path) <= limit
    assert bucket.proxy.fetched("ids.npy") < 1.1 * plain.stat().st_size


def test_a_node_fetches_its_share_once_for_all_of_its_ranks(bucket, tmp_path, monkeypatch):
    monkeypatch.setattr(foresight, "_FEW_PIECES", 0)
    bucket.proxy.fault = lambda _: 403 if len(bucket.proxy.requests) > 150 else None
    url = bucket.put(file := write_npy(tmp_path / "ids.npy", ids(4_000_000), "uint16"))
    settings = "train.global_batch=96", "partitioner.num_canonical_nodes=2", "data.shuffle=false"
    for rank in range(2):
        inputs(url, *settings, seq_len=1024, steps=range(1, 41), ranks=World(2, 2, rank))
    assert 0.49 < bucket.proxy.fetched("ids.npy") / file.stat().st_size < 0.6


def test_nodes_that_read_from_the_same_pieces_fetch_their_samples_alone(bucket, tmp_path, monkeypatch):
    monkeypatch.setattr(foresight, "_FEW_PIECES", 0)
    url = bucket.put(file := write_npy(tmp_path / "ids.npy", ids(2**20), "uint16"))
    inputs(url, "train.global_batch=8", seq_len=2**14, steps=range(1, 8), ranks=World(4, 1, 0))
    assert bucket.proxy.fetched("ids.npy") / file.stat().st_size < 0.26


def test_a_listing_of_over_a_thousand_objects_is_complete(bucket):
    names = [f"{number:04}.txt" for number in range(1010)]
    bucket.files.pipe({bucket / f"many/{name}": b"x" for name in names})
    assert [path.name for path in any_path(bucket / "many").glob("*.txt")] == names


def test_a_signed_url_is_read_and_its_query_is_recorded_nowhere(bucket, recipe, tmp_path, capfd):
    bucket.put(file := write_npy(tmp_path / "ids.npy", ids(600_000)))
    bucket.files.chmod(bucket / "ids.npy", "public-read")
    url = f"http://127.0.0.1:{bucket.proxy.server_port}/{bucket.name}/ids.npy?token=private%2Fword"
    bucket.proxy.fault = lambda request: None if request.path.endswith("token=private%2Fword") else 403
    turnout.train(recipe, VOCABULARY, f"data.train={json.dumps(url)}", "train.steps=2")
    turnout.train(recipe, VOCABULARY, f"data.train={file}", "train.steps=2", f"run_dir={tmp_path / 'local'}")
    assert read_metrics(tmp_path / "run") == read_metrics(tmp_path / "local")
    with pytest.raises(UserError, match="denied") as refusal:
        turnout.train(recipe, VOCABULARY, f"data.train={json.dumps(url + 's')}")
    written = [path.read_bytes() for path in (tmp_path / "run").rglob("*") if path.is_file()]
    assert b"private" not in b"".join([*written, f"{capfd.readouterr()}{refusal.value}".encode()])
