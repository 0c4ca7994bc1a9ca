import json
import pickle
import shutil

import pytest
import torch
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

import turnout
from tests.checkpoints.huggingface.families import FAMILIES, draw
from tests.checkpoints.huggingface.peers import (
    IDS,
    edit_config,
    load_peer,
    peer_greedy,
    peer_logits,
    save_peer,
    save_tokenizer,
)
from tests.support.commands import losses, write_recipe
from tests.support.models import relative_error
from turnout import UserError
from turnout.api import Weight
from turnout.checkpoints.huggingface.config import read_config
from turnout.checkpoints.huggingface.importing import open_hugging_face
from turnout.checkpoints.huggingface.tensors import link_tensors
from turnout.registry.discovery import Registry

FP32 = ("device=cpu", "precision.dtype=fp32")
VARIANTS = {
    "gpt2": ("gpt2", {}),
    "gpt2-untied": ("gpt2", {"tie_word_embeddings": False, "activation_function": "gelu", "n_inner": 24}),
    "llama": ("llama", {"rms_norm_eps": 1e-2}),
    "llama-biased-tied": ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    "llama-bf16-shards": ("llama", {"dtype": torch.bfloat16, "shard_size": "8KB", "num_key_value_heads": 1}),
    "mistral": ("mistral", {}),
}


@pytest.fixture(scope="module")
def peers(tmp_path_factory):
    """Each variant's folder and Transformers model."""
    folders = {name: tmp_path_factory.mktemp(name) for name in VARIANTS}
    return {
        name: (folders[name], save_peer(folders[name], family, **settings))
        for name, (family, settings) in VARIANTS.items()
    }


@pytest.fixture
def copy_of(peers, tmp_path):
    return lambda name: shutil.copytree(peers[name][0], tmp_path / name)


def edit_tensors(folder, change):
    path = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file(change(tensors), path, {"format": "pt"})


@pytest.mark.parametrize("block", ["standard", "optimized"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_gives_the_logits_and_greedy_continuation_of_transformers(peers, variant, block):
    folder, peer = peers[variant]
    model = turnout.load_model(folder, *FP32, f"block={block}")
    assert relative_error(model.logits(IDS), peer_logits(peer)) < 1e-5
    assert list(model.sample(IDS[:5], max_tokens=20, temperature=0)) == peer_greedy(peer, IDS[:5], 20)


def test_reads_files_as_older_transformers_saved_them(peers, copy_of):
    folder = copy_of("gpt2")
    mask = {"h.0.attn.bias": torch.ones(1, 1, 48, 48, dtype=torch.bool), "h.0.attn.masked_bias": torch.tensor(-1e4)}
    edit_tensors(folder, lambda tensors: {k.removeprefix("transformer."): v for k, v in tensors.items()} | mask)
    assert relative_error(turnout.load_model(folder, *FP32).logits(IDS), peer_logits(peers["gpt2"][1])) < 1e-5

    folder = copy_of("llama")
    edit_config(folder, rope_parameters=None, rope_scaling=None, rope_theta=500)
    assert relative_error(turnout.load_model(folder, *FP32).logits(IDS), peer_logits(peers["llama"][1])) < 1e-5


@pytest.mark.parametrize("both", [True, False])
def test_a_tied_table_may_be_saved_as_the_head(peers, copy_of, both):
    def move(tensors):
        table = tensors["transformer.wte.weight"].clone() if both else tensors.pop("transformer.wte.weight")
        return tensors | {"lm_head.weight": table}

    edit_tensors(folder := copy_of("gpt2"), move)
    assert relative_error(turnout.load_model(folder, *FP32).logits(IDS), peer_logits(peers["gpt2"][1])) < 1e-5


@given(data=st.data(), variant=st.sampled_from(["gpt2", "llama-biased-tied", "llama-bf16-shards"]))
def test_any_shard_is_that_part_of_the_whole(peers, data, variant):
    folder = peers[variant][0]
    described = read_config(json.loads((folder / "config.json").read_text()), Registry.installed())
    links = [part for link in link_tensors(described) for part in link.parts]
    link = data.draw(st.sampled_from([link for link in links if "qkv" in link.parameter]) | st.sampled_from(links))
    shape = link.parameter_shape
    bounds = [sorted(data.draw(st.tuples(st.integers(0, size), st.integers(0, size)))) for size in shape]
    whole = Weight(link.parameter, shape, torch.full(shape, torch.nan), (0,) * len(shape))
    shard = Weight(
        link.parameter, shape, torch.full([b - a for a, b in bounds], torch.nan), tuple(a for a, _ in bounds)
    )
    open_hugging_face(str(folder)).load([whole, shard])
    assert torch.equal(shard.values, shard.part(whole.values))


@pytest.mark.parametrize(
    ("variant", "key", "value"),
    [
        ("gpt2", "model_type", "falcon"),
        ("gpt2", "activation_function", "relu"),
        ("gpt2", "scale_attn_weights", False),
        ("gpt2", "scale_attn_by_inverse_layer_idx", True),
        ("gpt2", "add_cross_attention", True),
        ("gpt2", "head_dim", 16),
        ("gpt2", "n_layer", 10**9),
        ("gpt2", "n_embd", "wide"),
        ("llama", "hidden_act", "gelu"),
        ("llama", "attention_bias", True),
        ("llama", "rope_parameters", {"full_attention": {"rope_type": "yarn"}}),
        ("llama", "partial_rotary_factor", 0.5),
        ("llama", "rope_interleaved", True),
        ("llama", "is_causal", False),
        ("llama", "quantization_config", {"quant_method": "gptq"}),
        ("llama", "auto_map", {"AutoModelForCausalLM": "modeling.Model"}),
    ],
)
def test_refuses_a_setting_that_it_does_not_implement(copy_of, variant, key, value):
    edit_config(folder := copy_of(variant), **{key: value})
    with pytest.raises(UserError, match=f"config.json, {key}"):
        open_hugging_face(str(folder))


JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 70) | st.floats() | st.sampled_from(["", "auto", "4", "silu"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["type", "rope_theta"]), inner),
    max_leaves=3,
)


@settings(max_examples=15)
@given(value=JSON)
def test_any_value_in_a_config_gives_a_shape_or_a_message(peers, value):
    configs = [json.loads((peers["gpt2"][0] / "config.json").read_text())]
    configs += [draw(family, 1) | {"model_type": family, "vocab_size": 256} for family in FAMILIES]
    for config in configs:
        changes = [{key: value} for key in (*config, "rope_parameters", "auto_map")]
        if scaling := config.get("rope_scaling"):
            changes += [{"rope_scaling": scaling | {key: value}} for key in scaling]
        for change in changes:
            try:
                shape = read_config(config | change, Registry.installed()).shape
            except UserError:
                continue
            assert min(shape.n_layers, shape.n_kv_heads, shape.head_dim, shape.d_mlp, shape.vocab_size) > 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: {k: v for k, v in t.items() if "h.1.ln_2.bias" not in k}, "no tensor transformer.h.1.ln_2.bias"),
        (lambda t: t | {"score.weight": torch.ones(2, 32)}, "score.weight has no place"),
        (lambda t: t | {"transformer.wpe.weight": torch.ones(47, 32)}, r"wpe.weight is \[47, 32\]"),
        (lambda t: t | {"transformer.wpe.weight": torch.ones(48, 32, dtype=torch.int8)}, "quantized"),
        (lambda t: t | {"lm_head.weight": torch.ones(256, 32)}, "tie_word_embeddings is true"),
    ],
)
def test_refuses_tensors_that_the_config_does_not_describe(copy_of, change, message):
    edit_tensors(folder := copy_of("gpt2"), change)
    with pytest.raises(UserError, match=message):
        open_hugging_face(str(folder))


def test_refuses_biases_in_norms_alone(tmp_path):
    save_peer(tmp_path, "stablelm")
    with pytest.raises(UserError, match="biases everywhere or nowhere"):
        open_hugging_face(str(tmp_path))


def test_never_unpickles(copy_of):
    folder = copy_of("gpt2")
    (folder / "model.safetensors").unlink()
    (folder / "pytorch_model.bin").write_bytes(pickle.dumps({}))
    with pytest.raises(UserError, match="reads no pickled weights"):
        open_hugging_face(str(folder))


def test_names_a_damaged_or_missing_file(copy_of):
    folder = copy_of("llama-bf16-shards")
    shard = sorted(folder.glob("*.safetensors"))[1]
    shard.write_bytes(shard.read_bytes()[:-1])
    with pytest.raises(UserError, match=f"{shard.name} is not a whole safetensors file"):
        open_hugging_face(str(folder))
    shard.unlink()
    with pytest.raises(UserError, match=f"lacks {shard.name}"):
        open_hugging_face(str(folder))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": "../other.safetensors"}}))
    with pytest.raises(UserError, match="lie beside it"):
        open_hugging_face(str(folder))
    (folder / "vocab.json").write_text("{}")
    with pytest.raises(UserError, match=r"reads only tokenizer\.json"):
        open_hugging_face(str(folder))
    (folder / "config.json").write_text("{")
    with pytest.raises(UserError, match=r"config\.json is not valid JSON"):
        open_hugging_face(str(folder))


def test_a_mistyped_path_is_not_taken_for_a_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs").mkdir()
    for reference in ("runs/exmaple", "./model", "a/b/c"):
        with pytest.raises(UserError, match="There is no run or model at"):
            open_hugging_face(reference)


def test_the_fingerprint_follows_the_weights_and_not_the_files(peers, tmp_path):
    peers["llama"][1].save_pretrained(tmp_path / "sharded", max_shard_size="8KB")
    save_peer(tmp_path / "other", "llama", seed=1, rms_norm_eps=1e-2)
    first, sharded, other = (
        open_hugging_face(str(folder)).fingerprint
        for folder in (peers["llama"][0], tmp_path / "sharded", tmp_path / "other")
    )
    assert first == sharded != other


def test_rotary_positions_stay_distinct_in_pure_bf16(tmp_path):
    """bf16 has no 257, so angles formed in it would put the tokens at 256 and 257 in one place."""
    peer = save_peer(tmp_path, "llama", dtype=torch.bfloat16, num_hidden_layers=1).double()
    ids = torch.randint(256, (300,), generator=torch.Generator().manual_seed(1)).tolist()
    exact = peer_logits(peer, ids)[256:]
    with torch.no_grad():
        rounded = peer(torch.tensor([ids]), position_ids=torch.arange(300).bfloat16().long()[None], use_cache=True)
    for block in ("standard", "optimized"):
        model = turnout.load_model(tmp_path, "device=cpu", "precision={name: pure, dtype: bf16}", f"block={block}")
        assert (
            relative_error(model.logits(ids)[256:], exact) < 0.03 < relative_error(rounded.logits[0, 256:], exact) / 3
        )


def fine_tuning(tmp_path, origin, **sections):
    recipe = write_recipe(tmp_path, **sections)
    model = {"init_from": str(origin), "seq_len": 12}
    recipe.write_text(yaml.safe_dump(yaml.safe_load(recipe.read_text()) | {"model": model}))
    return recipe


def test_init_from_brings_the_shape_the_weights_and_the_tokenizer(tmp_path):
    peer = save_peer(tmp_path / "peer", "gpt2", vocab_size=270)
    tokenizer = save_tokenizer(tmp_path / "peer")
    recipe = fine_tuning(tmp_path, tmp_path / "peer", data={"shuffle": False}, train={"steps": 1, "global_batch": 1})
    with pytest.raises(UserError, match="their ids differ"):
        turnout.train(recipe, "data.tokenizer=bytes", quiet=True)
    with pytest.raises(UserError, match=r"model\.n_layers"):
        turnout.train(recipe, "model.n_layers=3", quiet=True)

    summary = turnout.train(recipe, quiet=True)
    ids = torch.tensor([tokenizer.encode((tmp_path / "corpus.txt").read_text())[:13]])
    # The config's dropout of 0.1 is not taken over.
    assert summary.loss == pytest.approx(peer(ids, labels=ids).loss.item(), rel=1e-5)

    turnout.export(summary.run_dir, tmp_path / "tuned")
    assert load_peer(tmp_path / "tuned").config.n_positions == 48


def test_a_restart_takes_init_from_before_the_first_save_and_its_own_checkpoint_after(copy_of, tmp_path):
    recipe = fine_tuning(tmp_path, origin := copy_of("llama"), train={"steps": 4})
    turnout.train(recipe, f"run_dir={tmp_path / 'whole'}", quiet=True)

    run = turnout.train(recipe, "train.stop_at=1", quiet=True).run_dir
    shutil.rmtree(run / "checkpoints")
    (run / ".saved").unlink()  # The folder is now as a kill before the first save leaves it.
    turnout.train(recipe, "train.stop_at=2", quiet=True)
    shutil.rmtree(origin)
    turnout.train(recipe, quiet=True)
    assert losses(run) == losses(tmp_path / "whole")
