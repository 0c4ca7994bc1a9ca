"""What an imported model brings, through training and out again."""

import json
import shutil

import pytest
import torch
import transformers

import turnout
from tests.checkpoints.huggingface.peers import (
    IDS,
    edit_config,
    load_peer,
    peer_greedy,
    peer_logits,
    save_peer,
    save_tokenizer,
)
from tests.support.data import prose
from turnout import UserError
from turnout.checkpoints.growth import with_rows
from turnout.checkpoints.origin import open_pretrained
from turnout.contracts.weight import Weight


def read(path):
    return json.loads(path.read_text())


def fine_tune(folder, *overrides):
    (folder / "text.txt").write_text(prose(200))
    places = [f"model.init_from={folder / 'model'}", f"data.train={folder / 'text.txt'}", f"run_dir={folder / 'run'}"]
    sizes = ["model.seq_len=16", "train.steps=2", "train.global_batch=2", "device=cpu", "precision.dtype=fp32"]
    return turnout.train("base", *places, *sizes, *overrides, quiet=True).run_dir


@pytest.mark.parametrize("family", ["gpt2", "llama", "mistral"])
def test_settings_that_training_has_no_use_for_survive_a_resume_and_the_export(tmp_path, family):
    model, out = tmp_path / "model", tmp_path / "out"
    save_peer(model, family, vocab_size=272, eos_token_id=[1, 0], pad_token_id=1, of_some_tool={"a": 1})
    tokenizer = save_tokenizer(model, starts=True)
    tokenizer.pad_token, tokenizer.model_max_length, tokenizer.chat_template = "<s>", 48, "{{ messages }}"
    tokenizer.save_pretrained(model)
    generation = {"eos_token_id": [1, 0], "do_sample": True, "temperature": 0.6}
    (model / "generation_config.json").write_text(json.dumps(generation))
    (model / "tokenizer.model").write_bytes(b"\xff pieces")
    config = read(model / "config.json")

    fine_tune(tmp_path, "train.stop_at=1")
    shutil.rmtree(model)
    turnout.export(fine_tune(tmp_path), out)
    assert config.items() <= read(out / "config.json").items()
    assert read(out / "config.json").get("rope_theta") == (None if family == "gpt2" else 500)
    assert (read(out / "generation_config.json"), (out / "tokenizer.model").read_bytes()) == (
        generation,
        b"\xff pieces",
    )
    exported = transformers.AutoTokenizer.from_pretrained(out)
    assert (exported.pad_token, exported.model_max_length, exported.chat_template) == ("<s>", 48, "{{ messages }}")
    assert exported.encode("the train") == tokenizer.encode("the train")


def test_what_training_changed_is_changed_in_the_config(tmp_path):
    save_peer(tmp_path / "model", "mistral", vocab_size=270, max_position_embeddings=8, sliding_window=8)
    save_tokenizer(tmp_path / "model")
    run = fine_tune(tmp_path)
    config = turnout.export(run, tmp_path / "out")
    assert (config["max_position_embeddings"], config["sliding_window"], config["eos_token_id"]) == (16, None, 0)
    ours = turnout.load_model(run).logits(IDS)
    torch.testing.assert_close(peer_logits(load_peer(tmp_path / "out")), ours, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("tied", [True, False])
def test_a_named_tokenizer_is_used_and_its_new_tokens_get_the_mean_row(tmp_path, tied):
    peer = save_peer(tmp_path / "model", "llama", vocab_size=270, eos_token_id=0, tie_word_embeddings=tied)
    chat = save_tokenizer(tmp_path / "model")
    chat.add_special_tokens({"eos_token": "<|end|>", "pad_token": "<pad>"})
    chat.chat_template = "{{ messages }}<|end|>"
    chat.save_pretrained(tmp_path / "chat")
    run = fine_tune(tmp_path, f"data.tokenizer={tmp_path / 'chat'}", "optimizer.lr=1e-12")

    config = turnout.export(run, tmp_path / "out")
    exported, trained = transformers.AutoTokenizer.from_pretrained(tmp_path / "out"), load_peer(tmp_path / "out")
    assert (exported.eos_token_id, exported.chat_template) == (chat.eos_token_id, chat.chat_template)
    assert (config["vocab_size"], trained.generation_config.eos_token_id) == (272, [0, chat.eos_token_id])
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        old = peer.state_dict()[name]
        torch.testing.assert_close(trained.state_dict()[name], torch.cat([old, old.mean(0).expand(2, -1)]))


def test_any_shard_of_a_grown_embedding_is_that_part_of_the_whole(tmp_path):
    old = save_peer(tmp_path, "llama").state_dict()["lm_head.weight"]
    whole, grown = torch.cat([old, old.mean(0).expand(9, -1)]), with_rows(open_pretrained(str(tmp_path)), 265)
    for row, height, column in ((0, 100, 0), (250, 10, 16), (256, 9, 0), (260, 5, 16), (265, 0, 0)):
        shard = Weight("output.weight", (265, 32), torch.empty(height, 16), (row, column))
        grown.load([shard])
        torch.testing.assert_close(shard.values, shard.part(whole))


def test_a_tokenizer_with_other_ids_is_refused(tmp_path):
    save_peer(tmp_path / "model", "llama", vocab_size=270)
    save_tokenizer(tmp_path / "model")
    with pytest.raises(UserError, match="their ids differ"):
        fine_tune(tmp_path, "data.tokenizer=bytes")


@pytest.mark.parametrize("file", ["config.json", "generation_config.json"])
def test_generation_stops_at_any_end_token_even_if_the_tokenizer_is_larger_than_the_model(tmp_path, file):
    peer, tokenizer = save_peer(tmp_path, "llama", vocab_size=270), save_tokenizer(tmp_path)
    tokenizer.add_special_tokens({"pad_token": "<pad>"})
    tokenizer.save_pretrained(tmp_path)
    made = peer_greedy(peer, tokenizer.encode("the"), 8)
    (tmp_path / file).write_text(json.dumps(read(tmp_path / file) | {"eos_token_id": [0, made[5]]}))
    text = turnout.generate(tmp_path, "device=cpu", prompt="the", max_tokens=8, temperature=0)
    assert text == tokenizer.decode(made[: made.index(made[5])]) != ""


def test_a_model_with_fewer_rows_than_its_tokenizer_has_ids_is_scored_as_it_is(tmp_path):
    peer, tokenizer = save_peer(tmp_path, "llama", vocab_size=270), save_tokenizer(tmp_path)
    tokenizer.add_special_tokens({"pad_token": "<pad>"})
    tokenizer.save_pretrained(tmp_path)
    (tmp_path / "val.txt").write_text(text := prose(9))
    ids = torch.tensor([[*tokenizer.encode(text), 0]])
    scored = turnout.evaluate(tmp_path, f"data.val={tmp_path / 'val.txt'}", "device=cpu")
    assert scored.val_loss == pytest.approx(peer(ids, labels=ids).loss.item(), rel=1e-5)


def test_a_prompt_that_is_cut_keeps_its_start_token(tmp_path):
    peer, tokenizer = save_peer(tmp_path, "llama", vocab_size=270), save_tokenizer(tmp_path, starts=True)
    edit_config(tmp_path, max_position_embeddings=8)
    model, ids = turnout.load_model(tmp_path, "device=cpu"), tokenizer.encode(prose(20))
    with pytest.warns(UserWarning, match="sees the last 8"):
        first, *later = model.sample(ids, max_tokens=4, temperature=0)
    assert [first] == peer_greedy(peer, [1, *ids[-7:]], 1)
    assert later == peer_greedy(peer, [1, *ids[-4:], first], 3)

    without = turnout.generate(
        tmp_path, "device=cpu", "data.start_token=false", prompt="the", max_tokens=4, temperature=0
    )
    assert without == tokenizer.decode(peer_greedy(peer, tokenizer.encode("the")[1:], 4))
