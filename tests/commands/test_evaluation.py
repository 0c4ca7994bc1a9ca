import json
import math
import shutil

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import turnout
from tests.checkpoints.huggingface.peers import IDS, load_peer, peer_logits, save_peer, save_tokenizer, train_run
from tests.commands.test_generation import PLUGIN
from tests.support import commands
from tests.support.models import relative_error
from turnout import UserError
from turnout.checkpoints.format import MANIFEST, STATE, digest

TEXT = "the naïve train takes another turnout → and stops. " * 5


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return train_run(tmp_path_factory.mktemp("run"), "checkpoint.every=1", data={"val_fraction": 0.05})


@pytest.fixture
def held_out(tmp_path):
    (tmp_path / "held out.txt").write_text(TEXT, encoding="utf-8")
    return f"data.val={tmp_path / 'held out.txt'}"


def peer_loss_sum(peer, ids, length):
    windows = (ids[start : start + length + 1] for start in range(0, len(ids) - 1, length))
    return sum(F.cross_entropy(peer_logits(peer, w[:-1]), torch.tensor(w[1:]), reduction="sum").item() for w in windows)


def trained_val_loss(run):
    return commands.read_metrics(run)[-1]["val_loss"]


def test_repeats_the_loss_that_training_reported(run):
    result = turnout.evaluate(run)
    assert result.val_loss == pytest.approx(trained_val_loss(run), rel=1e-6)
    assert result.bits_per_byte == pytest.approx(result.val_loss / math.log(2))
    earlier = turnout.evaluate(run / "checkpoints/step-000001")
    assert (earlier.step, result.step) == (1, 2) and earlier.val_loss != pytest.approx(result.val_loss, rel=1e-3)


def test_a_long_evaluation_shows_its_progress_on_standard_error(run, monkeypatch, capsys):
    monkeypatch.setattr("turnout.base.progress._SECONDS_BETWEEN_LINES", 0)
    tokens = turnout.evaluate(run, "train.micro_batch=1").tokens
    output, errors = capsys.readouterr()
    assert output == ""
    expected = [*range(8 * 16, tokens, 8 * 16), tokens]
    assert errors.splitlines() == [f"Evaluating: {done:,} of {tokens:,} tokens" for done in expected]


def test_keeps_the_precision_of_the_run_unless_told_otherwise(tmp_path):
    run = train_run(tmp_path, data={"val_fraction": 0.01}, precision={"name": "pure", "dtype": "bf16"})
    same = pytest.approx(trained_val_loss(run), rel=1e-6)
    assert turnout.evaluate(run).val_loss == same != turnout.evaluate(run, "precision.dtype=fp32").val_loss


@pytest.mark.parametrize(("overrides", "length"), [((), 48), (("model.seq_len=7", "train.micro_batch=3"), 7)])
def test_counts_every_token_once_and_every_byte_of_their_text(tmp_path, held_out, overrides, length):
    peer, tokenizer = save_peer(tmp_path / "peer", "gpt2", vocab_size=300), save_tokenizer(tmp_path / "peer")
    ids = [*tokenizer.encode(TEXT), tokenizer.eos_token_id]
    total, size = peer_loss_sum(peer, ids, length), len(TEXT.encode()) - len(tokenizer.decode(ids[:1]))
    result = turnout.evaluate(tmp_path / "peer", held_out, *overrides)
    assert (result.tokens, result.bytes, result.seq_len, result.step) == (len(ids) - 1, size, length, None)
    assert result.val_loss == pytest.approx(total / result.tokens, rel=1e-5)
    assert result.perplexity == pytest.approx(math.exp(total / result.tokens), rel=1e-4)
    assert result.bits_per_byte == pytest.approx(total / math.log(2) / size, rel=1e-5)


def test_needs_only_the_checkpoint_and_the_validation_data(tmp_path, held_out):
    run = train_run(tmp_path / "first", data={"val_fraction": 0.05})
    expected = turnout.evaluate(run, held_out)
    moved = shutil.move(run / "checkpoints/step-000002", tmp_path / "moved")
    shutil.rmtree(tmp_path / "first")
    assert turnout.evaluate(moved, held_out) == expected
    with pytest.raises(UserError, match=r"corpus\.txt"):
        turnout.evaluate(moved)


def test_a_run_from_a_cluster_of_gpus_is_evaluated_on_a_cpu(tmp_path, run):
    saved = shutil.copytree(run / "checkpoints/step-000002", tmp_path / "saved")
    state, manifest = (json.loads((saved / name).read_text()) for name in (STATE, MANIFEST))
    recipe = state["recipe"]
    recipe |= {"device": "cuda", "logger": [{"name": "absent/logger"}], "optimizer": {"name": "absent/optimizer"}}
    recipe["block"] |= {"attention": "xformers", "kernels": "native"}
    recipe["mesh"] |= {"dp_shard": 64, "tp": 8}
    recipe["precision"]["dtype"] = recipe["resolved"]["dtypes"]["compute"] = "fp16"
    recipe["resolved"]["hardware"]["name"] = "Tesla V100"
    (saved / STATE).write_text(json.dumps(state))
    manifest["files"][STATE] = digest(saved / STATE)
    (saved / MANIFEST).write_text(json.dumps(manifest))
    assert turnout.evaluate(saved) == turnout.evaluate(run, "precision.dtype=auto")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        *((o, "cannot apply") for o in ("optimizer.lr=1", "train.steps=5", "model.n_layers=1", "model={dropout: 0.1}")),
        *((o, "cannot apply") for o in ("run_dir=other", "seed=3", "data.shuffle=false", "model.init_from=other")),
        ("data.vall=x", "Did you mean 'val'"),
        ("model.seq_len=17", "16 learned positions"),
        ("mesh.tp=2", "mesh"),
        ("data.val_fraction=null", "there is no validation data"),
    ],
)
def test_refuses_an_override_that_cannot_apply(run, override, message):
    with pytest.raises(UserError, match=message):
        turnout.evaluate(run, override)


def test_refuses_training_data_that_it_would_not_read(run, held_out):
    with pytest.raises(UserError, match=r"only for data\.val_fraction"):
        turnout.evaluate(run, held_out, "data.train=other.txt")


def test_refuses_a_tail_that_the_run_trained_on(run):
    assert turnout.evaluate(run, "data.val_fraction=0.02").tokens < turnout.evaluate(run).tokens
    with pytest.raises(UserError, match=r"held out 0\.05 of its data"):
        turnout.evaluate(run, "data.val_fraction=0.06")


def test_the_tail_is_of_the_data_that_the_run_had_wherever_that_is(tmp_path):
    run = train_run(tmp_path, data={"val_fraction": 0.05})
    expected, moved = turnout.evaluate(run), shutil.copy(tmp_path / "corpus.txt", tmp_path / "moved.txt")
    (tmp_path / "corpus.txt").write_bytes(moved.read_bytes()[::-1])
    with pytest.raises(UserError, match=r"corpus\.txt has changed since the run"):
        turnout.evaluate(run)
    assert turnout.evaluate(run, f"data.train={moved}") == expected


def test_a_checkpoint_knows_what_it_trained_on_and_what_it_held_out(tmp_path, held_out):
    run = train_run(tmp_path, held_out)
    with pytest.warns(UserWarning, match="in both data.train and data.val"):
        turnout.evaluate(run, f"data.val={tmp_path / 'corpus.txt'}")
    copy = (tmp_path / "corpus.txt").rename(tmp_path / "copy.txt")
    with pytest.raises(UserError, match=r"trained on the tokens of .*copy\.txt"):
        turnout.evaluate(run, f"data.val={copy}")
    (tmp_path / "held out.txt").write_text(TEXT[::-1], encoding="utf-8")
    with pytest.raises(UserError, match=r"held out\.txt has changed since"):
        turnout.evaluate(run)
    assert turnout.evaluate(run, held_out).val_loss != pytest.approx(trained_val_loss(run))


def test_text_is_not_read_as_bytes_for_a_model_of_unknown_ids(tmp_path, held_out):
    np.save(tmp_path / "ids.npy", np.arange(2000, dtype=np.uint16) % 300)
    run = train_run(tmp_path, data={"train": "ids.npy", "val_fraction": 0.1})
    assert turnout.evaluate(run).bits_per_byte is None
    with pytest.raises(UserError, match="the model has no tokenizer"):
        turnout.evaluate(run, held_out)


def test_a_bad_id_in_data_too_large_to_scan_is_named(run, tmp_path, monkeypatch):
    monkeypatch.setattr("turnout.data.corpus.MAX_SCANNED_TOKENS", 0)
    ids = np.zeros(10**6, np.uint16)
    ids[2000] = 999  # Between the stretches that opening reads.
    np.save(tmp_path / "ids.npy", ids)
    with pytest.raises(UserError, match="token 2,000: the id 999 is outside"):
        turnout.evaluate(run, f"data.val={tmp_path / 'ids.npy'}")


def test_a_third_party_block_is_evaluated_once_its_plugin_is_named(tmp_path):
    block = {"name": "one_head", "width": 24, "taps": 2}
    run = train_run(tmp_path, plugins=[str(PLUGIN)], block=block, data={"val_fraction": 0.05})
    with pytest.raises(UserError, match="name them again"):
        turnout.evaluate(run)
    assert turnout.evaluate(run, f"plugins={PLUGIN}").val_loss == pytest.approx(trained_val_loss(run), rel=1e-6)
    with pytest.raises(UserError, match="other parameters"):
        turnout.evaluate(run, "plugins=[]", "block=standard")


def test_a_model_is_imported_trained_evaluated_and_exported_across_meshes(tmp_path, held_out):
    peer = save_peer(tmp_path / "peer", "llama", tie_word_embeddings=True)
    quick = ["data.tokenizer=bytes", "train.steps=1", "optimizer.lr=1e-9", "model.n_heads=4", held_out]
    recipe = commands.write_recipe(tmp_path, model={"init_from": "peer"}, mesh={"tp": 2, "pp": 2})
    run = turnout.train(recipe, *quick, nproc=4, quiet=True).run_dir
    ids = list(TEXT.encode())
    expected = pytest.approx(peer_loss_sum(peer, ids, 16) / (len(ids) - 1), rel=1e-5)

    assert trained_val_loss(run) == expected
    assert turnout.evaluate(run).val_loss == expected
    assert json.loads(commands.turnout("eval", run, "--nproc", 2, "--json", fresh=True).stdout)["val_loss"] == expected
    turnout.export(run, tmp_path / "out")
    assert relative_error(peer_logits(load_peer(tmp_path / "out"), IDS), peer_logits(peer, IDS)) < 1e-5
