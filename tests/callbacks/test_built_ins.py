import json
import math

import pytest
from safetensors.torch import load_file

import turnout
from tests.support.commands import losses, read_metrics
from turnout import UserError, train
from turnout.api import Callback


def test_samples_are_the_text_that_the_checkpoint_generates(recipe, capsys):
    options = {"max_tokens": 12, "temperature": 0.7, "seed": 3}
    samples = [{"name": "samples", "every": 4, "prompts": ["the", "a \x1b"], **options}, "samples"]
    run = train(recipe, "checkpoint.every=4", {"callbacks": samples}).run_dir
    model = turnout.load_model(run / "checkpoints/step-000004")
    expected = [{"prompt": prompt, "text": model.generate(prompt, **options)} for prompt in ("the", "a \x1b")]
    assert json.loads((run / "samples/step-000004.json").read_text()) == expected
    assert [path.name for path in (run / "samples-2").iterdir()] == ["step-000008.json"]
    assert "Sample at step 4: 'a \\x1b" in capsys.readouterr().out


def test_layer_stats_are_the_norms_of_each_layer(recipe):
    run = train(recipe, "callbacks={name: layer_stats, every: 3}", "checkpoint.every=1").run_dir
    lines = read_metrics(run)
    assert [line["step"] for line in lines if "weight_norm/tokens" in line] == [3, 6, 8]
    before, after = (load_file(run / f"checkpoints/step-00000{step}/rank-00000.safetensors") for step in (7, 8))
    names = [name for name in after if name.startswith("blocks.1.") and ":" not in name]
    assert lines[-1]["weight_norm/blocks.1"] == pytest.approx(math.hypot(*(after[n].norm() for n in names)))
    assert lines[-1]["update_norm/blocks.1"] == pytest.approx(
        math.hypot(*((after[n] - before[n]).norm() for n in names))
    )
    gradients = (norm for name, norm in lines[-1].items() if name.startswith("gradient_norm/"))
    assert math.hypot(*gradients) == pytest.approx(lines[-1]["grad_norm"])


def test_a_trace_has_the_chosen_steps_alone(recipe):
    run = train(recipe, "callbacks={name: profile, steps: [2, 4, 5, 7, 8]}", "train.stop_at=7").run_dir
    traces = {path.name: json.loads(path.read_text())["traceEvents"] for path in (run / "profile").iterdir()}
    updates = {name: sum(event.get("name") == "turnout::adamw" for event in events) for name, events in traces.items()}
    # A step updates the matrices, and then the vectors.
    assert updates == {"step-000002.json": 2, "step-000004.json": 4, "step-000007.json": 2}


class Scripted(Callback):
    def on_step(self, run):
        run.log({"score": [1, 3, 3.05, 4, 2, math.nan, 5, 1][run.step - 1]})


def test_early_stop_counts_through_resumes_and_holds_until_its_options_change(recipe, capsys):
    def launch(patience, *overrides):
        stop = {"name": "early_stop", "metric": "score", "mode": "max", "patience": patience, "min_delta": 0.1}
        return train(recipe, "data.val_fraction=0.1", "eval.every=1", {"callbacks": [Scripted, stop]}, *overrides)

    assert launch(2, "train.stop_at=5").stop_reason is None
    stopped = launch(2)
    assert stopped.step == 6 and "score has not improved on 4.0000, at step 4, for 2" in stopped.stop_reason
    again = launch(2)
    assert (again.step, again.speed, again.stop_reason) == (6, None, stopped.stop_reason)
    assert "Change that callback's options, or remove it" in capsys.readouterr().out
    assert len(losses(launch(3).run_dir)) == 8


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["callbacks=early_stop"], "early_stop: it decides at evaluations. Set data.val"),
        (["callbacks={name: early_stop, metric: val_loss/code}", "data.val_fraction=0.1"], "no val_loss/code"),
        (["callbacks=profile"], "8 steps, so step 10 never comes"),
        (["callbacks={name: tasks, tasks: x, include_path: missing}"], "missing is no folder"),
        (["callbacks=[{name: samples, evry: 3}]"], "Did you mean 'every'"),
    ],
)
def test_a_callback_that_cannot_work_is_refused_before_anything_is_written(recipe, settings, message):
    with pytest.raises(UserError, match=message):
        train(recipe, *settings)
    assert not (recipe.parent / "run").exists()
