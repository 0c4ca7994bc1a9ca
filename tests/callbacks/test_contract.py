import math
import os
from contextlib import closing
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

import turnout
from tests.callbacks.watchers import MARK, Diary, Vandal
from tests.support.commands import losses, read_metrics, write_recipe
from tests.support.forked import forked
from tests.support.models import relative_error
from turnout import UserError, train
from turnout.api import Callback
from turnout.checkpoints.format import State, list_checkpoints
from turnout.testing.ranks import Ranks
from turnout.training.ledger import Ledger

DIARY = ("data.val_fraction=0.1", "eval.every=2", "checkpoint.every=4")


def last_state(run_dir):
    return State.read(list_checkpoints(run_dir / "checkpoints")[-1])


def seen(run_dir):
    return load_file(run_dir / "Vandal/seen.safetensors")


def weights_at(run_dir, step):
    tensors = load_file(run_dir / f"checkpoints/step-{step:06d}/rank-00000.safetensors")
    return {name: tensor for name, tensor in tensors.items() if ":" not in name}


@pytest.fixture(scope="module")
def vandalized(tmp_path_factory):
    recipe = write_recipe(tmp_path_factory.mktemp("one"), optimizer={"name": "muon"}, train={"clip": 0.1})
    return recipe, train(recipe, {"callbacks": Vandal})


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return train(write_recipe(tmp_path_factory.mktemp("unbroken")), *DIARY, {"callbacks": [Diary()]}).run_dir


def test_calls_come_in_order_and_figures_reach_the_metrics(unbroken):
    calls = last_state(unbroken).callbacks["Diary"]["state"]["calls"]
    assert calls[5:12] == ["before 3", "step 3", "before 4", "step 4", "evaluation 4", "save 4", "before 5"]
    line = read_metrics(unbroken)[3]
    assert (line["calls"], line["gap"]) == (9, line["val_loss"] - line["loss"])


def test_it_reads_true_copies_and_cannot_change_the_curve(vandalized, tmp_path):
    recipe, summary = vandalized
    plain = train(recipe, f"run_dir={tmp_path / 'plain'}", "checkpoint={every: 1, keep: 9}").run_dir
    assert (summary.step, losses(summary.run_dir)) == (5, losses(plain)[:5])
    assert summary.stop_reason == "The callback Vandal has stopped the run at step 5: enough."
    assert [path.name for path in list_checkpoints(summary.run_dir / "checkpoints")] == ["step-000003", "step-000005"]
    found, before, after = seen(summary.run_dir), weights_at(plain, 2), weights_at(plain, 3)
    for name, weight in after.items():
        assert torch.equal(found[f"weights/{name}"], weight)
        assert torch.equal(found[f"updates/{name}"], weight - before[name])
    # Muon and clipping both overwrite the gradients.
    gradients = torch.cat([found[f"gradients/{name}"].flatten() for name in after])
    for norm in (gradients.double().norm(), found["norms/gradients"].norm()):
        assert norm == pytest.approx(read_metrics(plain)[2]["grad_norm"], rel=1e-5)
    assert torch.equal(found["logits"], turnout.load_model(plain / "checkpoints/step-000003").logits([5, 6, 7]))


def train_as_a_rank(*arguments):
    os.environ.update(RANK=str(dist.get_rank()), WORLD_SIZE=str(dist.get_world_size()))
    return train(*arguments, {"callbacks": Vandal}, quiet=True).step


@pytest.fixture(scope="module")
def ranks():
    with closing(Ranks(2)) as ranks:
        yield ranks


@pytest.mark.parametrize("axis", ["dp_shard", "dp_replicate", "cp", "tp", "pp"])
def test_on_any_mesh_it_sees_what_it_sees_in_one_process(vandalized, ranks, tmp_path, axis):
    recipe, alone = vandalized
    assert ranks.run(train_as_a_rank, recipe, f"mesh.{axis}=2", f"run_dir={tmp_path}") == [5, 5]
    expected, found = seen(alone.run_dir), seen(tmp_path)
    assert found.keys() == expected.keys()
    # The keys' bias has no gradient, and Adam makes whole updates of its rounding errors.
    for name in (name for name in found if not name.endswith("qkv.bias")):
        assert relative_error(found[name], expected[name]) < 2e-3, name
    assert losses(tmp_path) == pytest.approx(losses(alone.run_dir), rel=1e-4)


def test_gradients_are_unscaled_and_the_model_has_its_adapter(vandalized, tmp_path):
    recipe, base = vandalized
    tuning = f"model.init_from={base.run_dir}", "adapter=lora", "precision.dtype=fp16", "optimizer.lr=0.1"
    run = train(recipe, *tuning, f"run_dir={tmp_path}", {"callbacks": Vandal}).run_dir
    found, line = seen(run), read_metrics(run)[2]
    assert line["loss_scale"] > 1 and found["norms/gradients"].norm() == pytest.approx(line["grad_norm"], rel=1e-5)
    assert "weights/tokens.weight" in found and "updates/tokens.weight" not in found
    assert relative_error(found["logits"], turnout.load_model(run / "checkpoints/step-000003").logits([5, 6, 7])) < 2e-3


@pytest.mark.parametrize("at", ["before 4", "step 3", "step 4", "evaluation 4", "save 4", "evaluation 8"])
def test_a_run_that_fails_in_a_call_is_saved_and_resumes_as_if_it_had_not(unbroken, recipe, monkeypatch, at):
    arguments = recipe, *DIARY, {"callbacks": Diary(harm="raise", at=at)}
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setenv(MARK, "1")
        train(*arguments)
    run = recipe.parent / "run"
    assert last_state(run).step == int(at[-1]) - at.startswith("before")
    assert train(*arguments).finished
    expected, found = read_metrics(unbroken), read_metrics(run)
    extra = at in ("before 4", "step 3")  # The checkpoint of step 3 is one more that it hears of.
    assert found == [line | {"calls": line["calls"] + (extra and line["step"] > 3)} for line in expected]


@pytest.mark.parametrize(("harm", "at"), [("kill", "evaluation 6"), ("raise", "step 4")])
def test_two_ranks_that_end_in_a_call_resume_as_if_they_had_not(unbroken, recipe, tmp_path, monkeypatch, harm, at):
    settings = *DIARY, f"plugins={Path(__file__).with_name('watchers.py')}:Diary"
    settings += (f"callbacks={{name: Diary, harm: {harm}, at: {at}}}",)
    with monkeypatch.context() as patch:
        patch.setenv(MARK, "1")
        with forked("train", recipe, *settings, "--nproc", 2, log=tmp_path / "log") as process:
            process.join()
    assert (process.exitcode, last_state(tmp_path / "run").step) == (1, 4), (tmp_path / "log").read_text()
    run = train(recipe, *settings).run_dir
    assert last_state(run).callbacks == last_state(unbroken).callbacks
    for found, expected in zip(read_metrics(run), read_metrics(unbroken), strict=True):
        assert found == pytest.approx(expected, rel=1e-4, abs=1e-5)


def test_only_a_call_that_asks_for_results_waits_for_a_device_that_runs_behind(recipe, monkeypatch):
    waited = []

    class Sparing(Callback):
        def on_step(self, run):
            run.log({"square": run.step**2, "seen": run.metrics["step"] if run.step == 3 else math.inf})
            waited.append(read[-1] == run.step)

    read, original = [0], Ledger.read
    monkeypatch.setattr(Ledger, "read", lambda self, step: (read.append(step), original(self, step)))
    monkeypatch.setattr("turnout.training.loop._LAG", {"cpu": 1})
    lines = read_metrics(train(recipe, {"callbacks": Sparing}).run_dir)
    assert waited == [step == 3 for step in range(1, 9)]
    assert [(line["square"], line["seen"]) for line in lines] == [(n**2, 3 if n == 3 else None) for n in range(1, 9)]


@pytest.mark.parametrize(
    ("hook", "act", "message"),
    [
        ("on_step", lambda run: run.log({"loss": 0}), "logs 'loss'. Give each figure a name"),
        ("on_step", lambda run: run.log({"text": "a"}), "logs text as str"),
        ("on_step", lambda run: run.state.update(best=torch.ones(1)), "a checkpoint cannot keep"),
        ("on_step", lambda run: run.gradients, "sets reads_gradients = True"),
        ("on_start", lambda run: run.stop("now"), "calls run.stop in on_start"),
    ],
)
def test_a_misuse_is_explained_and_the_callback_is_closed(recipe, hook, act, message):
    closed = []
    methods = {hook: lambda self, run: act(run), "close": lambda self: closed.append(True), "__module__": __name__}
    with pytest.raises(UserError, match=f"The callback Wrong .*{message}"):
        train(recipe, {"callbacks": type("Wrong", (Callback,), methods)})
    assert closed == [True]
