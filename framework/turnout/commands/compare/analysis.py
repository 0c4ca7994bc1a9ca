"""From runs to the figures that tell them apart."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Literal

import numpy as np

from turnout.commands.compare.comparison import Comparison, Curves, Figures, Noise, Points, Result
from turnout.commands.compare.peak import peak_rate
from turnout.commands.compare.runs import Run, Series
from turnout.data.record import records_differ
from turnout.recipe.recipe import RECORD
from turnout.training.resume import PINNED_BY_CONTENT, flatten
from turnout.training.step import finite

_STRETCHES = 10
"""Neighbouring steps share the machine's moods, so the spread of speed is taken between stretches of a run."""
_MOST_POINTS = 400
_DEVIATIONS = 2
_MASKS = ("mask_documents", "end_of_document")
_DECIDE_THE_BATCHES = (
    "seed",
    "data.",
    "model.seq_len",
    "train.global_batch",
    "partitioner.num_canonical_nodes",
    "tokenizer",
)


def analyse(title: str, outcomes: Sequence[tuple[Result, Sequence[Run]]]) -> Comparison:
    """Fill in each variant's result from its runs, one for each seed. One that did not finish has none."""
    finished = {result.name: runs for result, runs in outcomes if runs}
    if not finished:
        return Comparison(title, "No variant finished.", 0, None, [result for result, _ in outcomes], [], {}, [])
    baseline, base = next(iter(finished.items()))
    results = [_filled(result, finished) if runs else result for result, runs in outcomes]
    differences = _differences(finished)
    notes = list(dict.fromkeys([*_family_notes(results), *_notes(finished, differences)]))
    comparison = Comparison(
        title, _description(base), len(base), baseline, results, _seed_noise(base), differences, notes
    )
    return replace(comparison, ancestors=_ancestors([runs[0] for runs in finished.values()]))


def _filled(result: Result, finished: dict[str, Sequence[Run]]) -> Result:
    runs, base = finished[result.name], next(iter(finished.values()))
    parents = (name for name, others in finished.items() if others[0].is_parent_of(runs[0]))
    return replace(
        result,
        figures=_figures(runs, base),
        curves=_curves(runs, base),
        parent=next(parents, runs[0].parent.get("path")),
        branch_step=runs[0].parent["step"],
    )


def _ancestors(runs: Sequence[Run]) -> list[Curves]:
    compared = {run.state.get("run_id") for run in runs}
    found = sorted((ancestor for run in runs for ancestor in run.ancestors()), key=lambda run: len(run.loss))
    longest = {run.state["run_id"]: run for run in found}
    return [replace(_curves([run], [run]), gap=[], val_sets={}) for key, run in longest.items() if key not in compared]


def _figures(runs: Sequence[Run], base: Sequence[Run]) -> Figures:
    rate, peak = _tokens_per_second(runs), peak_rate(runs[0])[0]
    low, high = np.percentile(np.divide.outer(_stretch_rates(runs), _stretch_rates(base)), [10, 90])
    ratio = rate / _tokens_per_second(base)
    speeds = [run.speed for run in runs if run.speed is not None]
    spent = {name: float(series[-1]) for name, series in _by_name([run.spent for run in runs]).items()}
    return Figures(
        steps=len(runs[0].loss),
        parameters=runs[0].parameters,
        tokens=round(spent["tokens"]),
        flops=finite(spent["flops"]),
        seconds=spent["seconds"],
        val_sets={name: finite(float(loss[-1])) for name, loss in _by_name([run.val_sets for run in runs]).items()},
        loss=finite(float(_mean_loss(runs)[-1])),
        val_loss=finite(float(np.mean([run.val_loss[-1] for run in runs]))),
        max_loss_gap=finite(float(np.fmax.reduce(np.abs(_gap(runs, base))))),
        noise=_noise(runs, base),
        skipped_steps=sum(run.skipped for run in runs),
        tokens_per_second=rate,
        mfu=rate * flops / peak if peak and (flops := runs[0].flops_per_token) else None,
        speed_ratio=ratio,
        speed_ratio_spread=(min(ratio, float(low)), max(ratio, float(high))),
        peak_memory=max((speed.peak_memory for speed in speeds), default=None),
        # The first seed pays for what is then cached.
        setup_seconds=max((speed.setup_seconds for speed in speeds), default=None),
        warm_up_seconds=max(run.warm_up_seconds for run in runs),
    )


def _tokens_per_second(runs: Sequence[Run]) -> float:
    return runs[0].step_tokens / float(np.median(np.concatenate([run.steady_seconds for run in runs])))


def _stretch_rates(runs: Sequence[Run]) -> list[float]:
    return [
        run.step_tokens / float(np.median(stretch))
        for run in runs
        for stretch in np.array_split(run.steady_seconds, min(_STRETCHES, len(run.steady_seconds)))
    ]


def _mean_loss(runs: Sequence[Run]) -> Series:
    mean: Series = np.mean([run.loss for run in runs], axis=0)
    return mean


def _by_name(seeds: Sequence[dict[str, Series]]) -> dict[str, Series]:
    """The mean of each series over the seeds."""
    return {name: np.mean([seed[name] for seed in seeds], axis=0) for name in seeds[0]}


def _gap(runs: Sequence[Run], base: Sequence[Run]) -> Series:
    """Over the steps that both have."""
    own, theirs = _mean_loss(runs), _mean_loss(base)
    return own[: len(theirs)] - theirs[: len(own)]


def _noise(runs: Sequence[Run], base: Sequence[Run]) -> Noise | None:
    if len(runs) < 2:
        return None
    metrics: tuple[Literal["val_loss", "loss"], ...] = ("val_loss", "loss")
    for metric in metrics:
        finals = np.array([[getattr(run, metric)[-1] for run in group] for group in (runs, base)])
        if np.isfinite(finals).all():
            gap = float(finals[0].mean() - finals[1].mean())
            noise = _DEVIATIONS * float(np.sqrt(finals.var(axis=1, ddof=1).mean()))
            return Noise(metric, gap, noise, abs(gap) <= noise)
    return None


def _seed_noise(base: Sequence[Run]) -> Points:
    """A few seeds say little about one step, so the variance is pooled over each tenth of the run."""
    if len(base) < 2:
        return []
    variance = np.var([run.loss for run in base], axis=0, ddof=1)
    points = _points(variance, lambda values: _DEVIATIONS * float(np.sqrt(values.mean())), _STRETCHES)
    return [(1, points[0][1]), *points, (len(variance), points[-1][1])] if points else []


def _curves(runs: Sequence[Run], base: Sequence[Run]) -> Curves:
    loss, validation = _points(_mean_loss(runs)), _points(np.mean([run.val_loss for run in runs], axis=0))
    sets = {name: _points(series) for name, series in _by_name([run.val_sets for run in runs]).items()}
    steps = sorted({step for points in (loss, validation, *sets.values()) for step, _ in points})
    spent = {
        name: [(step, float(series[step - 1])) for step in steps if np.isfinite(series[step - 1])]
        for name, series in _by_name([run.spent for run in runs]).items()
    }
    return Curves(loss, validation, _points(_gap(runs, base), _furthest), sets, spent)


def _furthest(values: Series) -> float:
    return float(values[np.abs(values).argmax()])


def _points(series: Series, merge: Callable[[Series], float] = np.mean, most: int = _MOST_POINTS) -> Points:
    """The finite values, merged with their neighbours where there are too many to draw."""
    steps = np.flatnonzero(np.isfinite(series))
    groups = np.array_split(steps, min(most, len(steps))) if len(steps) else []
    return [(round(float(group.mean())) + 1, float(merge(series[group]))) for group in groups]


def _differences(finished: dict[str, Sequence[Run]]) -> dict[str, dict[str, str]]:
    settings = {
        name: {key.removeprefix(f"{RECORD}."): str(value) for key, value in flatten(runs[0].recipe).items()}
        for name, runs in finished.items()
    }
    keys = dict.fromkeys(key for own in settings.values() for key in own if not key.startswith("parent."))
    rows = {key: {name: own.get(key, "") for name, own in settings.items()} for key in keys}
    # A resume records what `auto` stood for. Where that differs between runs, so does their data.
    undecided = dict.fromkeys(PINNED_BY_CONTENT, ("auto", ""))
    return {key: row for key, row in rows.items() if len(set(row.values()).difference(undecided.get(key, ()))) > 1}


def _description(base: Sequence[Run]) -> str:
    run = base[0]
    shape, batch = run.shape, run.recipe["train"]["global_batch"]
    seeds = f", {len(base)} seeds" if len(base) > 1 else ""
    return (
        f"{shape.n_layers} layers of width {shape.d_model}, {len(run.loss):,} steps of {batch:,} x {shape.seq_len:,} "
        f"tokens{seeds}, on {run.hardware['name']}"
    )


def _family_notes(results: Sequence[Result]) -> Iterator[str]:
    families = defaultdict(list)
    for result in results:
        if result.parent is not None:
            families[result.parent, result.branch_step].append(result.name)
    for (parent, step), names in families.items():
        yield f"{', '.join(names)} branched from {parent} at step {step:,}."
    if families:
        yield "A branch's steps, tokens, FLOPs and time include its parent's up to that step."


def _data_notes(runs: dict[str, Run]) -> Iterator[str]:
    """The same path may have held other content for each run."""
    (baseline, base), *others = runs.items()
    for name, run in others:
        # The training data's fingerprint covers its masks too, which are named as settings.
        alike = all(run.recipe["data"].get(key) == base.recipe["data"].get(key) for key in _MASKS)
        if alike and records_differ(run.data, base.data, "train"):
            yield f"{name} and {baseline} had different training data, so their training losses do not compare."
        if records_differ(run.data, base.data, "val"):
            yield f"{name} and {baseline} had different validation data, so their validation losses do not compare."
        elif len({one.recipe.get("eval", {}).get("max_tokens") for one in (run, base)}) > 1:
            yield f"{name} and {baseline} differ in eval.max_tokens, so their validation losses may be of other tokens."


def _notes(finished: dict[str, Sequence[Run]], differences: dict[str, dict[str, str]]) -> Iterator[str]:
    if keys := [key for key in differences if key.startswith(_DECIDE_THE_BATCHES)]:
        yield f"The variants differ in {', '.join(keys)}, so a gap may come from other batches or validation data."
    yield from _data_notes({name: runs[0] for name, runs in finished.items()})
    if len({len(runs[0].loss) for runs in finished.values()}) > 1:
        yield "The variants end at different steps, so their final losses are not alike. Gaps cover the shared steps."
    if "hardware.name" in differences:
        yield "The variants ran on different hardware."
    for name, runs in finished.items():
        if (done := len(runs[0].loss)) < (planned := runs[0].recipe["train"]["steps"]):
            yield f"{name} stopped at step {done:,} of {planned:,}."
        if skipped := sum(run.skipped for run in runs):
            yield f"{name} skipped {skipped:,} step(s)."
    for runs in finished.values():
        yield peak_rate(runs[0])[1]
    if any(runs[0].recipe["device"] == "cpu" for runs in finished.values()):
        yield "Peak memory on a CPU is the resident set of the largest rank, with Python and PyTorch."
