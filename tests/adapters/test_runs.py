"""Runs with an adapter or frozen parameters: what they hold, what they save, and how they find their base."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

import turnout
from tests.support.commands import read_metrics, write_recipe
from tests.support.models import random_batch, relative_error, small_shape
from turnout import UserError
from turnout.api import Mixin, Objective, Precision
from turnout.model.tuning import Tuning, adapters, matches
from turnout.testing.fixtures import local_model, scramble
from turnout_plugins.adapters.lora import LoRA
from turnout_plugins.blocks.optimized import Optimized

IDS = list(b"the train takes")


@pytest.fixture
def train(tmp_path):
    """Trains `name` from the run `base`, which has stopped at its second step."""
    recipe = write_recipe(tmp_path, data={"val_fraction": 0.1}, train={"steps": 4})

    def run(name, *overrides, base="base"):
        start = [f"model.init_from={tmp_path / base}"] if base else []
        return turnout.train(recipe, f"run_dir={tmp_path / name}", *start, *overrides, quiet=True)

    run("base", "train.stop_at=2", base=None)
    return run


def saved_weights(run):
    tensors = load_file(max((run / "checkpoints").iterdir()) / "rank-00000.safetensors")
    return {name: tensor for name, tensor in tensors.items() if ":" not in name}


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_a_resume_and_eval_repeat_the_run_from_a_checkpoint_of_the_adapter_alone(train, dtype):
    settings = "adapter={name: lora, rank: 2, dropout: 0.3}", f"precision.dtype={dtype}"
    whole = train("whole", *settings)
    train("parts", *settings, "train.stop_at=2")
    assert read_metrics(train("parts", *settings).run_dir) == read_metrics(whole.run_dir)
    assert all(".adapter." in name for name in saved_weights(whole.run_dir))
    assert turnout.evaluate(whole.run_dir).val_loss == pytest.approx(whole.val_loss, rel=1e-6)
    with pytest.raises(UserError, match=r"adapter\.rank: 2 -> 4"):
        train("parts", *settings, "adapter.rank=4", "train.steps=6")


def test_the_base_is_not_pruned_and_is_found_among_later_checkpoints_after_a_move(train, tmp_path):
    run = train("tuned", "adapter=lora", "train.stop_at=2").run_dir
    logits = turnout.load_model(run).logits(IDS)
    train("base", "checkpoint={every: 1, keep: 1}", base=None)
    assert turnout.load_model(run).logits(IDS).equal(logits)

    (tmp_path / "base").rename(tmp_path / "moved")
    for command in (turnout.load_model, turnout.evaluate, lambda _: train("tuned", "adapter=lora")):
        with pytest.raises(UserError, match=r"was at .*base/checkpoints/step-000002\. .* model\.init_from=PATH"):
            command(run)
    with pytest.raises(UserError, match="holds another model"):
        turnout.load_model(run, f"model.init_from={tmp_path / 'moved/checkpoints/step-000004'}")
    turnout.export(run, tmp_path / "out", f"model.init_from={tmp_path / 'moved'}")
    assert relative_error(turnout.load_model(tmp_path / "out").logits(IDS), logits) < 1e-5
    train("tuned", "adapter=lora", base="moved")
    turnout.load_model(run)  # The new checkpoint knows the new place.


def test_a_run_starts_from_one_with_an_adapter_as_from_its_merged_model(train, tmp_path):
    first = train("first", "adapter=lora", "optimizer.lr=0.05")
    for name, adapter in (("second", "lora"), ("full", "null")):
        still = train(name, f"adapter={adapter}", "optimizer.lr=0", base="first")
        assert turnout.evaluate(still.run_dir).val_loss == pytest.approx(first.val_loss, rel=1e-5)


def test_frozen_parameters_stay_and_their_checkpoint_needs_no_base(train, tmp_path):
    before = saved_weights(tmp_path / "base")
    run = train("frozen", "train.freeze=[tokens, 'blocks.0', '*_norm.bias']").run_dir
    shutil.rmtree(tmp_path / "base")
    turnout.load_model(run)
    same = {name for name, after in saved_weights(run).items() if after.equal(before[name])}
    layer = {name for name in before if name.startswith("blocks.0.")}
    assert same == layer | {"tokens.weight", "blocks.1.attention_norm.bias", "blocks.1.mlp_norm.bias"}


def test_an_adapter_on_random_weights_saves_them_too(train):
    run = train("random", "adapter=lora", base=None)
    assert turnout.evaluate(run.run_dir).val_loss == pytest.approx(run.val_loss, rel=1e-6)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("adapter={name: lora, targets: [query, c_attn]}", r"adapter.targets: 'c_attn' matches no projection.*mlp\.up"),
        ("adapter={name: lora, also_train: head}", "adapter.also_train: 'head' matches no parameter"),
        ("train.freeze=blocks.2", "train.freeze: 'blocks.2' matches no parameter"),
        ("train.freeze='*'", "no parameter is left to train"),
    ],
)
def test_a_pattern_without_effect_is_refused_by_train_and_check(recipe, override, message):
    for command in (turnout.train, turnout.check):
        with pytest.raises(UserError, match=message):
            command(recipe, override)


def test_a_pattern_matches_whole_words():
    name = "blocks.12.mlp_norm.weight"
    assert all(matches(name, [each]) for each in (name, "blocks.1?", "mlp_norm", "*norm", "blocks.*.weight"))
    assert not any(matches(name, [each]) for each in ("blocks.1", "mlp", "norm", "bias"))


@pytest.mark.parametrize("parameter", [torch.bfloat16, torch.float32])
def test_frozen_matrices_are_held_once_in_the_compute_dtype(parameter):
    local = local_model(small_shape(), precision=Precision(torch.bfloat16, parameter), tuning=Tuning(LoRA()))
    for weight in local.weights:
        assert weight.trainable == (".adapter." in weight.name)
        if not weight.trainable:
            assert weight.values.data_ptr() == local.model.get_parameter(weight.name).data_ptr()
        if len(weight.shape) == 2:
            assert weight.values.dtype == (torch.float32 if weight.trainable else torch.bfloat16)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.05)])
@pytest.mark.parametrize("dropout", [0.0, 0.4])
def test_the_in_place_update_has_the_gradients_of_plain_autograd(dtype, tolerance, dropout):
    def plainly(adapter):
        def forward(project, x):
            dropped = adapter.dropout(x) if dropout else x
            return project(x) + sum(p.scale * (dropped @ p.a.T) @ p.part.spread(p.b).T for p in adapter.low_rank())

        return forward

    shape, tuning, grads = small_shape(n_kv_heads=2), Tuning(LoRA(rank=3, alpha=2, dropout=dropout)), []
    fast = local_model(shape, Optimized(), precision=Precision(dtype, dtype), tuning=tuning)
    plain = local_model(shape, tuning=tuning)
    for adapter in adapters(plain.model).values():
        adapter.forward = plainly(adapter)
    for model in (fast, plain):
        scramble(model.weights)
        found = model.forward_backward([random_batch(shape)], Objective(Mixin(dtype), torch.tensor(48.0)))[1]
        grads.append(torch.cat([grad.flatten() for grad in found]))
    assert relative_error(*grads) < tolerance
