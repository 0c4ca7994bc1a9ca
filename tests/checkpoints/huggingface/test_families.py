"""Each family against Transformers, in fp32."""

import json
import shutil
from contextlib import closing

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import turnout
from tests.checkpoints.huggingface.families import FAMILIES, LENGTH, draw
from tests.checkpoints.huggingface.peers import load_peer, peer_greedy, peer_logits, save_peer, train_run
from tests.checkpoints.huggingface.stepping import WINDOWS, gradient_errors, settings_for
from tests.support.commands import losses
from tests.support.models import relative_error
from turnout import UserError
from turnout.base.hardware import World, find_device
from turnout.recipe.recipe import load_recipe
from turnout.testing.ranks import Ranks
from turnout.training.plan import make_plan

IDS = WINDOWS[0, :LENGTH].tolist()
FP32 = ("device=cpu", "precision.dtype=fp32")
MESHES = ("dp_shard", "cp", "tp", "pp")


@pytest.fixture(scope="module")
def peers(tmp_path_factory):
    """From a family and a seed to a folder, and the model in it."""
    made = {}

    def peer(family, seed=0):
        if (family, seed) not in made:
            folder = tmp_path_factory.mktemp(family)
            made[family, seed] = folder, save_peer(folder, family, seed=seed, **draw(family, seed))
        return made[family, seed]

    return peer


@pytest.fixture(scope="module")
def ranks():
    with closing(Ranks(2)) as ranks:
        yield ranks


@pytest.fixture
def tokens(tmp_path):
    np.save(path := tmp_path / "tokens.npy", np.arange(4000, dtype=np.uint16) * 7 % 256)
    return path


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("family", FAMILIES)
def test_logits_and_greedy_text_agree_from_a_config_of_either_version(peers, family, seed, tmp_path):
    folder, peer = peers(family, seed)
    model, expected = turnout.load_model(folder, *FP32), peer_logits(peer, IDS)
    assert relative_error(model.logits(IDS), expected) < 1e-5
    assert list(model.sample(IDS[:14], max_tokens=16, temperature=0)) == peer_greedy(peer, IDS[:14], 16)

    older = shutil.copytree(folder, tmp_path / "older")
    (older / "config.json").write_text(json.dumps(draw(family, seed) | {"model_type": family, "vocab_size": 256}))
    assert relative_error(turnout.load_model(older, *FP32).logits(IDS), expected) < 1e-5


@pytest.mark.parametrize("family", FAMILIES)
def test_gradients_agree_on_one_process_and_on_meshes(peers, family, ranks, tokens, tmp_path):
    folder = peers(family)[0]
    peer = load_peer(folder)
    loss = peer(WINDOWS, labels=WINDOWS).loss
    loss.backward()
    # Saved in place of the weights, the gradients come in under our names.
    for parameter in peer.parameters():
        parameter.data = parameter.grad
    peer.save_pretrained(tmp_path / "gradients")

    arguments = (settings_for(folder, tokens), str(tmp_path / "gradients"), loss.item())
    errors = gradient_errors(*arguments)
    for mesh in MESHES:
        for rank, found in enumerate(ranks.run(gradient_errors, *arguments, f"mesh.{mesh}=2")):
            errors |= {f"{name}, {mesh} rank {rank}": error for name, error in found.items()}
    assert {name: error for name, error in errors.items() if not error < 1e-5} == {}


@pytest.mark.filterwarnings("ignore:.*records no tokenizer")
@pytest.mark.parametrize("family", FAMILIES)
def test_the_export_has_the_imported_tensors_and_after_training_our_loss(peers, family, tokens, tmp_path):
    folder = peers(family, seed := FAMILIES.index(family) % 3)[0]
    settings = [*settings_for(folder, tokens), "train.steps=2", "schedule.warmup_steps=0"]
    still = turnout.train("base", *settings, "optimizer.lr=0", f"run_dir={tmp_path / 'still'}", quiet=True).run_dir
    config = turnout.export(still, tmp_path / "same")
    before, after = (load_file(each / "model.safetensors") for each in (folder, tmp_path / "same"))
    assert before.keys() == after.keys() and all(torch.equal(before[name], after[name]) for name in before)
    assert json.loads((folder / "config.json").read_text()).items() <= config.items()

    np.save(tmp_path / "val.npy", WINDOWS[0].numpy())
    settings += ["optimizer.lr=0.02", f"data.val={tmp_path / 'val.npy'}", f"run_dir={tmp_path / 'run'}"]
    summary = turnout.train("base", *settings, quiet=True)
    turnout.export(summary.run_dir, tmp_path / "tuned")
    tuned, untuned = (
        model(WINDOWS[:1], labels=WINDOWS[:1]).loss.item()
        for model in (load_peer(tmp_path / "tuned"), peers(family, seed)[1])
    )
    assert summary.val_loss == pytest.approx(tuned, rel=1e-5) and tuned != pytest.approx(untuned, rel=1e-3)


LLAMA = {"norm": "rmsnorm", "mlp": "swiglu", "positions": "rope", "bias": False}
YARN = {"type": "yarn", "factor": 2, "original_length": 8, "truncate": False}


@pytest.mark.parametrize(
    ("model_type", "block", "model"),
    [
        ("llama", "standard", LLAMA | {"head_dim": 6, "rope_scaling": YARN, "mlp": "geglu"}),
        ("mistral", "standard", LLAMA | {"window": 5}),
        ("qwen2", "optimized", LLAMA | {"qkv_bias": True, "window": [5, None], "n_layers": 3}),
        ("qwen3", "optimized", LLAMA | {"qk_norm": "head"}),
        ("smollm3", "optimized", LLAMA | {"rope_layers": [True, False]}),
        ("phi3", "optimized", LLAMA | {"rope_fraction": 0.5}),
        ("gpt_neox", "optimized", {"positions": "rope", "rope_fraction": 0.5}),
        ("gpt_neox", "gpt_neox", {"positions": "rope", "bias": False}),
        ("olmo2", "olmo2", LLAMA | {"qk_norm": "full"}),
        ("gemma3_text", {"name": "gemma3", "cap": 5.0}, LLAMA | {"qk_norm": "head", "window": [5, None]}),
    ],
)
def test_a_run_from_scratch_is_exported_as_the_family_that_has_its_keys(tmp_path, model_type, block, model):
    run = train_run(tmp_path, block=block, model={"n_heads": 4, "n_kv_heads": 2} | model)
    assert turnout.export(run, tmp_path / "out")["model_type"] == model_type
    assert (
        relative_error(peer_logits(load_peer(tmp_path / "out"), IDS[:16]), turnout.load_model(run).logits(IDS[:16]))
        < 1e-5
    )


@pytest.mark.parametrize(
    ("block", "model", "message"),
    [
        ("optimized", LLAMA | {"window": [3, 5]}, r"qwen2: it cannot have model.window=\[3, 5\]"),
        ("optimized", LLAMA | {"qk_norm": "full"}, "qwen3: it cannot have model.qk_norm=full"),
        ("olmo2", LLAMA, "olmo2: it cannot have model.qk_norm=none"),
    ],
)
def test_an_export_that_would_be_another_model_is_refused_by_key(tmp_path, block, model, message):
    with pytest.raises(UserError, match=message):
        turnout.export(train_run(tmp_path, block=block, model=model), tmp_path / "out")


def test_the_block_is_picked_through_a_resume_and_from_a_run_and_another_is_refused(peers, tokens, tmp_path):
    folder = shutil.copytree(peers("gpt_neox")[0], tmp_path / "neox")

    def train(origin, name, *overrides):
        settings = (*settings_for(origin, tokens), "train.steps=3", f"run_dir={tmp_path / name}")
        return turnout.train("base", *settings, *overrides, quiet=True).run_dir

    whole = train(folder, "whole", "block.kernels=reference")
    assert "name: turnout/gpt_neox\n  kernels: reference" in (whole / "recipe.yaml").read_text()
    train(folder, "parts", "block.kernels=reference", "train.stop_at=1")
    # The standard block has the same parameters, so only the mathematics tells it apart.
    for origin in (folder, whole):
        with pytest.raises(UserError, match=r"'optimized'.* does not compute .* needs the block 'gpt_neox'"):
            train(origin, "other", "block=turnout/optimized")
        with pytest.raises(UserError, match="needs the block 'gpt_neox'"):
            turnout.load_model(origin, "block=standard")
    shutil.rmtree(folder)
    assert losses(train(folder, "parts", "block.kernels=reference")) == losses(whole)
    assert "turnout/gpt_neox" in (train(whole, "next") / "recipe.yaml").read_text()


def test_a_block_option_that_the_model_decides_cannot_be_changed(peers):
    with pytest.raises(UserError, match=r"block\.cap: the recipe says 9.0, but .* has 4.0"):
        turnout.load_model(peers("gemma3_text")[0], "block.cap=9")


BLOCKS = """
import turnout
from turnout_plugins.blocks.optimized import Optimized, OptimizedBlock

class Undeclared(Optimized):
    scale: float = 1.0

    def build(self, shape, layer, attention):
        block = OptimizedBlock(shape, layer, attention)
        block.mlp.register_forward_hook(lambda module, inputs, out: out * self.scale)
        return block

@turnout.hookimpl
def turnout_block():
    yield turnout.Component("undeclared", "", Undeclared)
"""


def test_a_block_that_claims_nothing_is_taken_if_it_computes_the_same(peers, tmp_path):
    (tmp_path / "mine.py").write_text(BLOCKS)
    (folder, peer), settings = peers("qwen3"), (*FP32, f"plugins={tmp_path / 'mine.py'}", "block=undeclared")
    assert relative_error(turnout.load_model(folder, *settings).logits(IDS), peer_logits(peer, IDS)) < 1e-5
    with pytest.raises(UserError, match="does not compute"):
        turnout.load_model(folder, *settings, "block.scale=1.01")


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("llama", "rope_scaling", {"rope_type": "dynamic", "factor": 2.0}),
        ("llama", "rope_scaling", {"rope_type": "yarn", "factor": 2.0, "mrope_section": [1, 1]}),
        ("llama", "sliding_window", 5),
        ("mistral", "layer_types", ["sliding_attention"] * 4),
        ("qwen2", "layer_types", ["chunked_attention"] * 4),
        ("qwen3", "attention_bias", True),
        ("smollm3", "no_rope_layers", [1]),
        ("phi3", "rope_scaling", {"type": "longrope", "short_factor": [1.0], "long_factor": [2.0]}),
        ("phi3", "rope_scaling", {"type": "yarn", "factor": 2.0}),
        ("olmo2", "attention_bias", True),
        ("gpt_neox", "attention_bias", False),
        ("gemma3_text", "attn_logit_softcapping", 50.0),
        ("gemma3_text", "use_bidirectional_attention", True),
        ("gemma3_text", "rope_parameters", {"sliding_attention": {"rope_type": "linear", "factor": 2.0}}),
    ],
)
def test_a_setting_that_is_not_implemented_is_refused_by_name(family, key, value, tmp_path):
    config = draw(family, 0) | {"model_type": family, "vocab_size": 256, key: value}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match=f"config.json, {key}"):
        turnout.load_model(tmp_path)


@pytest.mark.parametrize(("recipe", "parameters"), [("llama3.2-1b", 1_235_814_400), ("qwen3-0.6b", 596_049_920)])
def test_the_recipes_have_the_published_sizes(recipe, parameters):
    plan = make_plan(load_recipe(recipe, ["data.train={source: stdlib}"]), World(), find_device("cpu"))
    assert plan.cost.parameters + plan.shape.d_model == parameters
