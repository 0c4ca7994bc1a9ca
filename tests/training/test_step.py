import math

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from tests.support.commands import read_metrics, with_schedule, write_recipe
from tests.support.models import FLOAT64, local_model, random_batch, relative_error
from turnout import RunError, UserError, train
from turnout.api import IGNORE, Batch, World
from turnout.base.hardware import find_device
from turnout.recipe.recipe import load_recipe
from turnout.training.assembly import assemble
from turnout.training.plan import make_plan
from turnout.training.step import train_step
from turnout.training.validation import validation_losses
from turnout_plugins.optimizers.adamw import AdamW


def job_for(recipe, *overrides):
    return assemble(make_plan(load_recipe(recipe, overrides), World(), find_device("cpu")))


def gradients(job, batch):
    """The unscaled gradients that one step hands to the optimizer, read from AdamW's first moment."""
    train_step(job, 1, batch).outcome()
    return {name: state["exp_avg"] / 0.1 for name, state in job.optimizer.optimizer.state.items()}


def worst(actual, expected):
    return max(relative_error(actual[name], grad, floor=1e-4) for name, grad in expected.items())


@pytest.mark.parametrize("clip", [0.05, 0])
def test_steps_follow_a_plain_pytorch_loop_in_float64(recipe, clip):
    job = job_for(recipe, f"train.clip={clip}", "train.micro_batch=5", "optimizer.eps=1e-6")
    model = local_model(job.plan.shape, precision=FLOAT64, seed=17).model
    start = {name: parameter.detach().clone() for name, parameter in model.named_parameters()}
    groups = [{"params": [p], "weight_decay": 0.1 * (p.ndim > 1)} for p in model.parameters()]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95), eps=1e-6)
    for step, lr in enumerate([1.5e-3, 3e-3, 3e-3 * (0.55 + 0.45 * math.cos(math.pi / 6))], start=1):
        batch = random_batch(job.plan.shape, 12, seed=step)
        metrics = train_step(job, step, batch).outcome().metrics
        optimizer.zero_grad()
        (loss := model(batch) / batch.labels.numel()).backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), clip or math.inf)
        for group in optimizer.param_groups:
            group["lr"] = lr
        optimizer.step()
        assert [metrics["loss"], metrics["grad_norm"], metrics["lr"]] == pytest.approx(
            [loss.item(), norm.item(), lr], rel=1e-5
        )
    moved = {weight.name: weight.values - start[weight.name] for weight in job.model.weights}
    assert worst(moved, {name: parameter - start[name] for name, parameter in model.named_parameters()}) < 1e-3


@pytest.mark.parametrize(
    "change", ["train.micro_batch=1", "train.micro_batch=2", "train.activation_checkpointing=true"]
)
@pytest.mark.parametrize("block", ["standard", "optimized"])
def test_how_a_batch_is_computed_changes_no_gradient(recipe, block, change):
    """With dropout on, and rows of 0, 1 and 7 real labels."""
    settings = [f"block={block}", "model.dropout=0.2", "train.clip=0"]
    whole = job_for(recipe, *settings)
    batch = random_batch(whole.plan.shape, 3)
    batch.labels[torch.arange(16) >= torch.tensor([[0], [1], [7]])] = IGNORE
    assert worst(gradients(job_for(recipe, *settings, change), batch), gradients(whole, batch)) < 1e-5


def test_compiled_blocks_give_the_same_gradients(recipe):
    settings = ["model.dropout=0.2", "train.activation_checkpointing=true"]
    eager = job_for(recipe, *settings)
    batch, graphs = random_batch(eager.plan.shape), torch._dynamo.utils.counters["stats"]["unique_graphs"]
    # Tracing is what Turnout can get wrong. Generating C++ from the trace would add a minute.
    with torch.compiler.set_stance(force_backend="aot_eager"):
        compiled = gradients(job_for(recipe, *settings, "train.compile=true"), batch)
    assert worst(compiled, gradients(eager, batch)) < 1e-5
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == graphs + 1


def test_fp16_gradients_are_right_on_a_step_where_the_scale_grows(recipe):
    job = job_for(recipe, "precision.dtype=fp16", "mixin.growth_interval=1", "mixin.initial_scale=1024", "train.clip=0")
    batch = random_batch(job.plan.shape)
    assert worst(gradients(job, batch), gradients(job_for(recipe, "train.clip=0"), batch)) < 2e-2
    assert job.optimizer.mixin.get_grad_div_scale() == 2048


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_an_overflow_leaves_weights_and_moments_as_they_were(recipe, optimizer):
    job = job_for(recipe, f"optimizer={optimizer}", "precision.dtype=fp16", "mixin.initial_scale=4294967296")
    shards = [*job.model.weights, *job.optimizer.state_shards()]
    before = [shard.values.clone() for shard in shards]
    metrics = train_step(job, 1, random_batch(job.plan.shape)).outcome().metrics
    assert (metrics["skipped"], metrics["grad_norm"], metrics["loss_scale"]) == (True, None, 2**32)
    assert all(torch.equal(shard.values, old) for shard, old in zip(shards, before, strict=True))


@pytest.mark.parametrize("policy", ["full", "default", "pure"])
def test_norm_gains_move_at_a_rate_that_bf16_could_not_hold(recipe, policy):
    job = job_for(recipe, f"precision={policy}", "precision.dtype=bf16", "optimizer.lr=1e-4", "train.steps=20")
    for step in range(1, 21):
        train_step(job, step, random_batch(job.plan.shape))
    gain = next(weight.values for weight in job.model.weights if weight.name == "norm.weight")
    assert 1e-4 < (gain - 1).abs().max() < 2**-8


def test_an_optimizer_may_start_its_state_from_the_weights(recipe, monkeypatch):
    seen, build = {}, AdamW.build

    def remember(self, weights, precision):
        seen.update({weight.name: weight.values.clone() for weight in weights})
        return build(self, weights, precision)

    monkeypatch.setattr(AdamW, "build", remember)
    job = job_for(recipe, "optimizer=adamw", "seed=4242")
    torch.testing.assert_close(seen, {weight.name: weight.values for weight in job.model.weights}, rtol=0, atol=0)


def test_validation_loss_is_the_mean_over_every_token(tmp_path):
    np.save(tmp_path / "held.npy", tokens := np.random.default_rng(0).integers(256, size=16 * 5 + 7))
    job = job_for(write_recipe(tmp_path, data={"val": "held.npy"}))
    model, total = local_model(job.plan.shape, precision=FLOAT64, seed=17).model, 0
    for start in range(0, len(tokens) - 1, 16):
        batch = Batch.from_windows(torch.tensor(tokens[None, start : start + 17]))
        context = model.context(batch)
        hidden = model.norm(model.transform(model.embed(batch.tokens, context), context, model.blocks.values()))
        total += F.cross_entropy(hidden[0] @ model.projection.T, batch.labels[0], reduction="sum").item()
    loss = validation_losses(job.model, job.plan, 4)["val_loss"]
    assert loss == pytest.approx(total / (len(tokens) - 1), rel=1e-6)


def test_a_padded_vocabulary_is_never_stored_and_takes_no_probability(recipe):
    job = job_for(recipe, "model.vocab_size=257", "model.init_std=1e-9")
    assert job.parameters["tokens.weight"] == 257 * 32
    assert train_step(job, 1, random_batch(job.plan.shape)).outcome().metrics["loss"] == pytest.approx(math.log(257))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("precision.dtype=fp16 mixin=bf16", "underflow without loss scaling"),
        ("precision=custom precision.reduce_dtype=fp16 mixin=fp32", "underflow without loss scaling"),
        ("model.n_heads=5", r"model.n_heads: 5 does not divide model.d_model, 32. The nearest that do: 2, 4, 8"),
        ("model.n_heads=4 model.n_kv_heads=3", "3 does not divide model.n_heads"),
        ("model.positions=rope model.d_model=6", "must be even"),
        ("model.max_positions=8", "more than the model's 8 learned positions"),
        ("model.d_model=65536 model.n_layers=1000", "parameters need about .* TiB on each rank"),
        ("train.global_batch=16000000 model.seq_len=16000", "samples a rank need about"),
        ("mixin.hysteresis=3", "The mixin 'fp32' has no options"),
        ("data.train=absent.txt", "absent.txt"),
    ],
)
def test_a_run_that_cannot_work_is_refused_before_it_starts(recipe, overrides, message):
    with pytest.raises(UserError, match=message):
        train(recipe, *overrides.split())
    assert not (recipe.parent / "run").exists()


def test_metrics_have_a_line_for_each_step_and_validation_where_it_ran(recipe):
    summary = train(recipe, "data.val_fraction=0.1", "eval.every=3", quiet=True)
    lines = read_metrics(summary.run_dir)
    assert [line["step"] for line in lines] == list(range(1, 9))
    assert set(lines[0]) == {"step", "tokens", "loss", "grad_norm", "lr", "skipped", "loss_scale"}
    assert [line["step"] for line in lines if "val_loss" in line] == [3, 6, 8]
    assert (summary.finished, summary.loss, summary.val_loss) == (True, lines[-1]["loss"], lines[-1]["val_loss"])


def test_running_out_of_memory_fails_the_run_with_advice(recipe):
    greedy = "from turnout.api import Schedule\nclass Custom(Schedule):\n    def factor(self, *_): bytearray(2**60)"
    with pytest.raises(RunError, match=r"Out of memory at 12 sample.*Set train.micro_batch=6,"):
        train(recipe, *with_schedule(recipe.parent, greedy))
