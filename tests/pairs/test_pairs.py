"""Features where they meet. `make pairs` runs every recipe, and `make test` a few."""

import os

import pytest
import torch

import turnout
from tests.checkpoints.huggingface.peers import IDS, load_peer, peer_logits
from tests.pairs.choices import CHOICES, NOT_EXPORTED, REFUSED, all_pairs, cover, pairs_of
from tests.support import chats
from tests.support.commands import read_metrics, write_corpus
from tests.support.data import prose, write_jsonl
from turnout import UserError

SEED = os.environ.get("TURNOUT_TEST_PAIRS")
FROZEN_STAGE = cover(0)[0] | {"tuning": "frozen", "mesh": "pp"}
RECIPES = cover(int(SEED)) if SEED else [*cover(0)[3::16], FROZEN_STAGE]
COMMON = "device=cpu", "model.seq_len=32", "data.val_fraction=0.05", "train={steps: 4, global_batch: 4}", "eval.every=2"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pairs")
    chats.save_chat_tokenizer(folder / "tokenizer")
    sizes = {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 4}
    sizes |= {"num_key_value_heads": 2, "pad_token_id": None}
    chats.save_chat_model(folder / "gpt2", "gpt2")
    chats.save_chat_model(folder / "olmo2", "olmo2", **sizes)
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    chats.save_chat_model(folder / "qwen3_moe", "qwen3_moe", **sizes, **experts)
    write_corpus(folder / "corpus.txt", words=1500)
    chats.write_chats(folder / "chats.jsonl", chats.conversations(100, most_words=2))
    documents = write_jsonl(folder / "documents.jsonl", [prose(5, seed) for seed in range(80)])
    turnout.prepare(documents, folder / "prepared", tokenizer=str(folder / "tokenizer"))
    return folder


def overrides(choices, folder, data, *, without=()):
    chosen = [each for kind, name in choices.items() if kind not in without for each in CHOICES[kind][name]]
    placed = [each.replace("FOLDER", str(data if each.startswith("data.") else folder)) for each in chosen]
    return [*COMMON, f"data.tokenizer={folder / 'tokenizer'}", *placed]


def assert_same_curve(lines, expected, choices):
    """Ranks add in another order. In fewer bits that can move a value across a rounding step, or a token's expert."""
    exact = (choices["policy"], choices["matmul"]) == ("fp32", "wide")
    loss, norm = (2e-5, 2e-4) if exact else (5e-3, 6e-2)
    assert [sorted(line) for line in lines] == [sorted(line) for line in expected]
    for line, same in zip(lines, expected, strict=True):
        assert (line["step"], line["lr"], line["skipped"]) == (same["step"], same["lr"], same["skipped"])
        assert line["grad_norm"] == pytest.approx(same["grad_norm"], rel=norm)
        for name in {"loss", "val_loss"} & line.keys():
            assert line[name] == pytest.approx(same[name], rel=loss)


def test_every_pair_of_choices_is_in_a_recipe_that_trains_or_is_itself_refused():
    trained = [pairs_of(choices) for choices in cover(0) if not pairs_of(choices) & REFUSED.keys()]
    assert set().union(*trained) == set(all_pairs()) - REFUSED.keys()


@pytest.mark.parametrize("choices", RECIPES, ids=lambda choices: ", ".join(choices.values()))
def test_a_recipe_gives_one_process_s_curve_and_a_model_or_is_refused(choices, folder, tmp_path, request):
    bucket = request.getfixturevalue("bucket") if choices["storage"] == "bucket" else None
    data, runs = (bucket.put(folder), bucket) if bucket else (folder, tmp_path)
    on_mesh, alone = overrides(choices, folder, data), overrides(choices, folder, data, without=["mesh"])
    run = last = runs / "run"
    if refused := pairs_of(choices) & REFUSED.keys():
        with pytest.raises(UserError, match=REFUSED[refused.pop()]):
            turnout.train("base", *on_mesh, f"run_dir={run}", nproc=2, quiet=True)
        assert not (tmp_path / "run").exists()
        return

    whole = tmp_path / "whole"
    turnout.train("base", *overrides(choices, folder, folder, without=["mesh"]), f"run_dir={whole}", quiet=True)
    turnout.train("base", *on_mesh, f"run_dir={run}", "train.stop_at=2", nproc=2, quiet=True)
    if choices["goes on"] == "branched":
        alone, last = [*alone, f"branch_from={run}"], runs / "branch"
    summary = turnout.train("base", *alone, f"run_dir={last}", quiet=True)
    for name in ("run", "branch") if bucket else ():
        if bucket.files.exists(bucket / name):
            bucket.files.get(bucket / f"{name}/metrics.jsonl", str(tmp_path / name / "metrics.jsonl"))
    lines = {
        line["step"]: line
        for name in ("run", "branch")
        if (tmp_path / name).exists()
        for line in read_metrics(tmp_path / name)
    }
    assert_same_curve(list(lines.values()), read_metrics(whole), choices)

    plugins = [each for each in alone if each.startswith("plugins=")]
    assert turnout.evaluate(last, *plugins).val_loss == pytest.approx(summary.val_loss, rel=2e-3)
    model = turnout.load_model(last, *plugins, "precision.dtype=fp32")
    logits = model.logits(IDS)
    assert list(model.sample(IDS, max_tokens=1, temperature=0)) == [logits[-1].argmax()]
    if reason := NOT_EXPORTED.get(choices["model"]):
        with pytest.raises(UserError, match=reason):
            turnout.export(last, tmp_path / "model", *plugins)
    else:
        turnout.export(last, tmp_path / "model")
        torch.testing.assert_close(peer_logits(load_peer(tmp_path / "model")), logits, atol=1e-4, rtol=1e-4)
