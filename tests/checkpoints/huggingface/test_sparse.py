"""Models with experts, in and out. The conformance kit compares each family's logits and tensors with Transformers'."""

import peft
import pytest
import torch

import turnout
from tests.checkpoints.huggingface.peers import IDS, load_peer, peer_greedy, peer_logits, save_peer, train_run
from tests.support.commands import losses, write_recipe
from tests.support.models import relative_error

LLAMA = "model={norm: rmsnorm, mlp: swiglu, positions: rope, bias: false}"
SIZES = {"hidden_size": 32, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 4}
SIZES |= {"num_key_value_heads": 2, "num_experts_per_tok": 2, "pad_token_id": None}
FAMILIES = {
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 16, "mlp_only_layers": [0]},
    "olmoe": {"num_experts": 4},
}


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("mixtral", ["block={name: moe, z_loss: 0}"]),
        ("qwen3_moe", ["block={name: moe, dense_layers: 1, d_expert: 24, active: 1}", "model.qk_norm=head"]),
        ("olmoe", ["block={name: moe, d_expert: 8, balance: none}", "model.qk_norm=full"]),
    ],
)
def test_a_run_is_exported_as_the_family_that_fits(tmp_path, family, overrides):
    run = train_run(tmp_path, LLAMA, *overrides)
    assert turnout.export(run, tmp_path / "out")["model_type"] == family
    model, peer = turnout.load_model(run), load_peer(tmp_path / "out")
    assert relative_error(model.logits(IDS), peer_logits(peer)) < 1e-5
    assert list(model.sample(IDS[:4], max_tokens=8, temperature=0)) == peer_greedy(peer, IDS[:4], 8)


def test_a_balancing_bias_is_announced_at_the_start_and_refused_at_export(tmp_path, capsys):
    run = turnout.train(write_recipe(tmp_path), LLAMA, "block={name: moe, balance: bias}", "train.steps=1").run_dir
    assert "cannot be exported: mixtral, qwen3_moe and olmoe lack a balancing bias" in capsys.readouterr().out
    with pytest.raises(turnout.UserError, match=r"mixtral: .*balancing_bias=True"):
        turnout.export(run, tmp_path / "out")


def tuning(folder, name):
    return write_recipe(folder), "model={n_heads: 4}", f"model.init_from={folder / 'base'}", f"run_dir={folder / name}"


@pytest.mark.parametrize("family", FAMILIES)
def test_lora_adapts_each_expert_and_both_exports_agree(tmp_path, family):
    base = save_peer(tmp_path / "base", family, **SIZES, **FAMILIES[family])
    settings = "adapter={name: lora, rank: 2}", "optimizer.lr=0.05", "block.balance_weight=0.1"
    run = turnout.train(*tuning(tmp_path, "run"), "block=moe", *settings, quiet=True).run_dir
    turnout.export(run, tmp_path / "merged")
    turnout.export(run, tmp_path / "adapter", adapter=True)
    merged, logits = load_peer(tmp_path / "merged"), turnout.load_model(run).logits(IDS)
    before, after = (model.model.layers[1].mlp.experts.down_proj for model in (base, merged))
    assert (before != after).flatten(1).any(1).all()
    assert relative_error(logits, peer_logits(merged)) < 1e-5
    with torch.no_grad():
        assert relative_error(logits, peer_logits(peft.PeftModel.from_pretrained(base, tmp_path / "adapter"))) < 1e-5


@pytest.mark.parametrize("mesh", ["ep: 2", "tp: 2"])
def test_a_model_is_imported_and_adapted_on_a_mesh_as_in_one_process(tmp_path, mesh):
    save_peer(tmp_path / "base", "mixtral", **SIZES, **FAMILIES["mixtral"])
    settings = "adapter={name: lora, rank: 2}", "train.steps=3", "optimizer.lr=0.01"
    alone = turnout.train(*tuning(tmp_path, "alone"), *settings, quiet=True).run_dir
    spread = turnout.train(*tuning(tmp_path, "spread"), *settings, f"mesh={{{mesh}}}", nproc=2, quiet=True).run_dir
    assert losses(spread) == pytest.approx(losses(alone), rel=1e-5)
