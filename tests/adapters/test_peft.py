"""LoRA beside PEFT: the exported adapter gives PEFT our logits, and PEFT's gradients are ours."""

import json

import peft
import pytest
import torch
from safetensors.torch import load_file

import turnout
from tests.checkpoints.huggingface.peers import IDS, load_peer, peer_logits, save_peer, save_tokenizer
from tests.support.commands import write_recipe
from tests.support.models import relative_error
from turnout import UserError
from turnout.api import Batch, Mixin, Objective, World
from turnout.base.hardware import find_device
from turnout.checkpoints.origin import with_base
from turnout.checkpoints.pretrained import open_run
from turnout.recipe.recipe import load_recipe
from turnout.training.assembly import assemble
from turnout.training.plan import make_plan

SMALL = {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 4}
CASES = {
    "llama": ("llama", {}, {}),
    "some parts": (
        "llama",
        {"attention_bias": True, "mlp_bias": True},
        {"targets": ["q_proj", "1.*.value"]},
    ),
    "own weights too": ("llama", {"tie_word_embeddings": True}, {"also_train": ["tokens", "norm", "0.mlp.up"]}),
    "transposed and joined": ("gpt2", {}, {"alpha": 5}),
    "joined gate and up": ("phi3", SMALL | {"num_key_value_heads": 2, "pad_token_id": None}, {}),
    "joined by head": ("gpt_neox", SMALL, {"targets": ["query", "value", "down"]}),
}


def tune(folder, *overrides, **adapter):
    """A few large steps on the model in `folder/base`. Returns the recipe's arguments."""
    recipe = write_recipe(folder, adapter={"name": "lora", "rank": 3} | adapter, data={"tokenizer": "bytes"})
    recipe.write_text(recipe.read_text().replace("d_model: 32", "").replace("n_heads: 2", ""))
    arguments = recipe, f"model.init_from={folder / 'base'}", "train.steps=3", "optimizer.lr=0.05", *overrides
    turnout.train(*arguments, quiet=True)
    return arguments


@pytest.mark.parametrize(("family", "settings", "adapter"), CASES.values(), ids=CASES)
def test_peft_and_the_merged_export_give_the_logits_that_were_trained(tmp_path, family, settings, adapter):
    base = save_peer(tmp_path / "base", family, **settings)
    before = peer_logits(base)
    tune(tmp_path, **adapter)
    ours = turnout.load_model(tmp_path / "run").logits(IDS)
    turnout.export(tmp_path / "run", tmp_path / "merged")
    turnout.export(tmp_path / "run", tmp_path / "adapter", adapter=True)
    assert relative_error(before, ours) > 0.05
    assert relative_error(peer_logits(load_peer(tmp_path / "merged")), ours) < 1e-5
    assert relative_error(peer_logits(peft.PeftModel.from_pretrained(base, tmp_path / "adapter")), ours) < 1e-5


@pytest.mark.parametrize("block", ["optimized", "standard"])
def test_the_loss_and_each_gradient_are_pefts(tmp_path, block):
    base = save_peer(tmp_path / "base", "llama")
    recipe, *overrides = tune(tmp_path, f"block={block}")
    config = turnout.export(tmp_path / "run", tmp_path / "adapter", adapter=True)
    assert config == json.loads((tmp_path / "adapter" / "adapter_config.json").read_text())
    assert (config["r"], config["lora_alpha"], config["rank_pattern"], len(config["target_modules"])) == (3, 6, {}, 7)
    peer = peft.PeftModel.from_pretrained(base, tmp_path / "adapter", is_trainable=True)
    (loss := peer(torch.tensor([IDS]), labels=torch.tensor([IDS])).loss).backward()

    recipe = load_recipe(recipe, overrides)
    plan = make_plan(recipe, World(), find_device("cpu"))
    model = assemble(plan, with_base(open_run(tmp_path / "run"), None, recipe.registry)).model
    tokens = torch.tensor(len(IDS) - 1.0)
    total, grads = model.forward_backward(
        [Batch.from_windows(torch.tensor([IDS]))], Objective(Mixin(torch.float32), tokens)
    )
    assert float(total / tokens) == pytest.approx(loss.item(), rel=1e-5)
    # The two name their parameters differently, so each is known by its values.
    theirs = {p.detach().numpy().tobytes(): p.grad for p in peer.parameters() if p.requires_grad}
    ours = {w.values.numpy().tobytes(): grad for w, grad in zip(model.weights, grads, strict=True) if w.trainable}
    assert ours.keys() == theirs.keys()
    assert max(relative_error(ours[key], theirs[key]) for key in ours) < 1e-4


def test_new_tokens_are_learnt_and_reach_peft(tmp_path):
    save_peer(tmp_path / "base", "llama", vocab_size=270)
    tokenizer = save_tokenizer(tmp_path / "base")
    tokenizer.add_tokens(["stops."])
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    arguments = tune(tmp_path, f"data.tokenizer={tmp_path / 'tokenizer'}", "train.stop_at=2")
    turnout.train(*arguments[:-1], quiet=True)
    turnout.export(tmp_path / "run", tmp_path / "adapter", adapter=True)
    rows = load_file(tmp_path / "adapter" / "adapter_model.safetensors")["base_model.model.lm_head.weight"]
    assert relative_error(rows[270], rows[:270].mean(0)) > 0.5
    peer = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")
    assert (
        relative_error(peer_logits(peer, [*IDS, 270]), turnout.load_model(tmp_path / "run").logits([*IDS, 270])) < 1e-5
    )


def test_a_run_without_an_adapter_has_none_to_export(recipe, tmp_path):
    turnout.train(recipe, "train.steps=1", quiet=True)
    with pytest.raises(UserError, match="without an adapter"):
        turnout.export(tmp_path / "run", tmp_path / "out", adapter=True)
    assert not (tmp_path / "out").exists()
