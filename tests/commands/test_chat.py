"""From conversations to a model that answers, beside Transformers."""

import json
import subprocess

import pytest
import torch
import transformers

import turnout
from tests.checkpoints.huggingface.peers import load_peer, peer_greedy
from tests.support.chats import conversations, labeled, save_chat_model, template, write_chats
from tests.support.commands import TURNOUT, losses, read_metrics
from tests.support.commands import turnout as command

CHATS = conversations(24)


def settings(folder, run="run", model="model"):
    data = f"data={{train: {folder / 'chats.jsonl'}, val_fraction: 0.25}}"
    sizes = "model.seq_len=192", "train.global_batch=4", "device=cpu", "precision.dtype=fp32"
    return "chat", f"model.init_from={folder / model}", f"run_dir={folder / run}", data, *sizes


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    write_chats(folder / "chats.jsonl", CHATS)
    _, tokenizer = save_chat_model(folder / "model")
    turnout.train(*settings(folder), quiet=True)
    turnout.export(folder / "run", folder / "out")
    return folder, tokenizer


@torch.no_grad()
def loss_alone(model, tokenizer, chats):
    total = count = 0
    for ids, trained in (map(torch.tensor, labeled(tokenizer, messages)) for messages in chats):
        each = torch.nn.functional.cross_entropy(model(ids[None, :192]).logits[0, :-1], ids[1:192], reduction="none")
        total, count = total + each[trained[1:192]].sum().item(), count + trained[1:192].sum().item()
    return total / count


@pytest.mark.parametrize(("family", "sizes"), [("llama", {}), ("gpt2", {"n_positions": 192})])
def test_the_loss_is_that_of_each_conversation_alone(tmp_path, family, sizes):
    write_chats(tmp_path / "chats.jsonl", CHATS)
    model, tokenizer = save_chat_model(tmp_path / "model", family, **sizes)
    whole = "train={epochs: 1, global_batch: 20}", "optimizer.lr=0", "model.dropout=0"
    summary = turnout.train(*settings(tmp_path), *whole, quiet=True)
    assert losses(summary.run_dir) == pytest.approx([loss_alone(model, tokenizer, CHATS[:18])], rel=1e-5)
    assert summary.val_loss == pytest.approx(loss_alone(model, tokenizer, CHATS[18:]), rel=1e-5)
    assert turnout.evaluate(summary.run_dir).val_loss == pytest.approx(summary.val_loss)


def test_the_run_is_the_same_on_other_meshes_and_through_a_resume(tuned):
    folder, _ = tuned
    for stop, mesh in enumerate(["mesh.dp_shard=2", "mesh.cp=2", "mesh.tp=2"], 1):
        turnout.train(*settings(folder, "moved"), mesh, f"train.stop_at={stop}", nproc=2, quiet=True)
    turnout.train(*settings(folder, "moved"), "mesh.pp=2", nproc=2, quiet=True)
    for line, same in zip(read_metrics(folder / "moved"), read_metrics(folder / "run"), strict=True):
        assert line == pytest.approx(same, rel=1e-4)


def test_the_export_answers_as_generate_does(tuned):
    folder, _ = tuned
    tokenizer, peer = transformers.AutoTokenizer.from_pretrained(folder / "out"), load_peer(folder / "out")
    assert tokenizer.convert_tokens_to_ids("<|end|>") in peer.generation_config.eos_token_id
    model, asked = turnout.load_model(folder / "run"), [messages[:-1] for messages in CHATS[:3]]
    answers = []
    for messages in asked:
        ids = peer_greedy(peer, tokenizer.apply_chat_template(messages, add_generation_prompt=True).input_ids, 12)
        answers.append(tokenizer.decode([token for token in ids if token not in peer.generation_config.eos_token_id]))
    assert [model.generate(messages, max_tokens=12, temperature=0) for messages in asked] == answers
    assert model.generate_all(asked, max_tokens=12, temperature=0) == answers


def test_a_base_model_learns_to_chat_and_to_stop(tmp_path, recipe):
    said = [("left", "up"), ("right", "down")]
    turns = [[{"role": "user", "content": a}, {"role": "assistant", "content": b}] for a, b in said]
    write_chats(tmp_path / "chats.jsonl", [a + b for a in turns for b in turns] * 8)
    (tmp_path / "mine.jinja").write_text(template())
    turnout.train(recipe, "model.positions=rope", "train.steps=1", f"run_dir={tmp_path / 'base'}", quiet=True)
    tuning = f"data.chat_template={tmp_path / 'mine.jinja'}", "train.epochs=50", "optimizer.lr=1e-2"
    run = turnout.train(*settings(tmp_path, model="base"), *tuning, quiet=True).run_dir
    chat = "generate", run, "--chat", "--temperature", 0
    assert command(*chat, "--prompt", "right").stdout == "down\n"
    (tmp_path / "asked.txt").write_text("left\r\n\r\nright")
    lines = command(*chat, "--prompts", tmp_path / "asked.txt").stdout.splitlines()
    assert list(map(json.loads, lines)) == [{"prompt": a, "completion": b} for a, b in said]
    talk = subprocess.run([*TURNOUT, *map(str, chat)], input="left\n\nright\n", capture_output=True, text=True)
    assert talk.stdout == "up\ndown\n", talk.stderr
    assert "no chat template" in command("generate", tmp_path / "base", "--chat", status=2).stderr


def test_samples_shows_what_is_trained_on(tuned):
    shown = command("samples", *settings(tuned[0]), "--step", 1, "--text").stdout
    assert shown.count("assistant\\n⟦") == shown.count("⟦") - 1 > 4 and "<|end|>⟧" in shown


def test_a_template_that_writes_the_date_resumes_on_a_later_day(tuned, tmp_path):
    (tmp_path / "dated.jinja").write_text("{{ strftime_now('%d %b %Y') }}" + template())
    dated = *settings(tuned[0], "dated"), f"data.chat_template={tmp_path / 'dated.jinja'}"
    turnout.train(*dated, "data.chat_date=2024-02-29", "train.stop_at=1", quiet=True)
    assert turnout.evaluate(turnout.train(*dated, quiet=True).run_dir).val_loss > 0


def test_the_chat_recipe_has_a_learning_rate_for_each_way():
    from turnout.recipe.recipe import load_recipe

    ways = [[], ["adapter=lora"], ["adapter=lora", "optimizer.lr=0.5"]]
    assert [load_recipe("chat", way).optimizer.options.lr for way in ways] == [1e-4, 1e-3, 0.5]


def test_epochs_are_refused_beside_weights_or_another_length(recipe):
    weighted = f"data.train=[{{path: {recipe.parent / 'corpus.txt'}, weight: 1}}, {{source: stdlib, weight: 2}}]"
    for other, cause in (
        (weighted, "weights repeat"),
        ("train.steps=3", "Give only one"),
        ("train.tokens=9", "only one"),
    ):
        with pytest.raises(turnout.UserError, match=cause):
            turnout.train(recipe, "train.epochs=1", other, quiet=True)
