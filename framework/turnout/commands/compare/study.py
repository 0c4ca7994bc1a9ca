"""One comparison from start to end: check every variant, train what is left, and report."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import takewhile
from pathlib import Path

from turnout.base.errors import RunError, UserError
from turnout.commands.compare.analysis import analyse
from turnout.commands.compare.comparison import Comparison, Result
from turnout.commands.compare.output import claimed, write_report
from turnout.commands.compare.runner import progress, run_trial, saved_step
from turnout.commands.compare.runs import Run
from turnout.commands.compare.table import gist, print_table
from turnout.commands.compare.trials import Trial, Unread, plan_trials
from turnout.commands.compare.variants import MAX_VARIANTS, Variant, grid
from turnout.launch.display import LineReporter
from turnout.launch.reporter import Reporter
from turnout.training.inheritance import load_run_recipe

MAX_SEEDS = 32

_Say = Callable[[str], None]


def compare_variants(
    recipe: str, overrides: Sequence[str], vary: Sequence[str], out: Path, nproc: int, seeds: int, *, quiet: bool
) -> Comparison:
    if not 1 <= seeds <= MAX_SEEDS:
        raise UserError(f"--seeds must be between 1 and {MAX_SEEDS}, not {seeds}.")
    if not vary and seeds == 1:
        raise UserError("There is nothing to compare. Add --vary KEY=A,B, or give two or more run folders.")
    variants, say = grid(vary, nproc), (Reporter() if quiet else LineReporter()).note
    if seeds > 1 and "seed" in variants[0].settings:
        raise UserError("--seeds and --vary seed=... both choose the seeds. Leave one out.")
    # A mistyped key, name or value ends the command. A combination that cannot run is one of its findings.
    recipes = [load_run_recipe(recipe, [*overrides, *variant.overrides]) for variant in variants]
    if any(override.partition("=")[0].strip() == "run_dir" for override in overrides):
        say(f"Warning: run_dir is not used. Each variant runs in a folder of its own under {out / 'runs'}.")

    trials: dict[str, list[Trial]] = {}
    errors: dict[str, str] = {}
    for variant, loaded in zip(variants, recipes, strict=True):
        try:
            trials[variant.name] = plan_trials(variant, loaded, seeds, out.absolute() / "runs")
        except Unread:
            raise
        except UserError as error:
            errors[variant.name] = str(error)
        except Exception as error:
            errors[variant.name] = f"{type(error).__name__}: {error}"
    if not trials:
        reasons = set(errors.values())
        raise UserError(reasons.pop() if len(reasons) == 1 else "\n".join(f"{k}: {v}" for k, v in errors.items()))
    for name, reason in errors.items():
        say(f"Warning: {name} is refused, and the others go on: {reason}")

    with claimed(out):
        # Seed by seed, so that a machine that drifts is not slower for one variant alone.
        queue = [trial for same_seed in zip(*trials.values(), strict=True) for trial in same_seed]
        runs = _train(queue, partial(run_trial, recipe=recipe, overrides=overrides), errors, say, quiet=quiet)
        outcomes = [_outcome(variant, trials.get(variant.name, []), runs, errors) for variant in variants]
        varied = " and ".join(variants[0].settings) or "seed"
        return _report(
            analyse(f"{Path(recipe).name.removesuffix('.yaml')}, varying {varied}", outcomes), out, quiet=quiet
        )


def compare_folders(folders: Sequence[Path], out: Path, *, quiet: bool) -> Comparison:
    paths = [folder.resolve() for folder in folders]
    if len(paths) < 2 or len(set(paths)) < len(paths):
        raise UserError("Give two or more different run folders, or a recipe and --vary KEY=A,B.")
    if len(paths) > MAX_VARIANTS:
        raise UserError(f"That is {len(paths):,} runs, and a report holds {MAX_VARIANTS}. Compare fewer at once.")
    levels = zip(*(path.parent.parts for path in paths), strict=False)
    shared = len(list(takewhile(lambda names: len(set(names)) == 1, levels)))
    outcomes = [
        (Result("/".join(path.parts[shared:]), {}, "finished", None, [str(path)]), [Run.read(folder)])
        for folder, path in zip(folders, paths, strict=True)
    ]
    with claimed(out):
        return _report(analyse(f"{len(paths)} runs compared", outcomes), out, quiet=quiet)


def _train(
    queue: Sequence[Trial], train: Callable[[Trial], None], errors: dict[str, str], say: _Say, *, quiet: bool
) -> dict[Path, Run]:
    """The runs that finish, by folder. A variant's first failure is added to `errors`, and ends that variant."""
    runs, several_seeds = {}, len(queue) > len({trial.variant.name for trial in queue})
    for number, trial in enumerate(queue, start=1):
        name = trial.variant.name
        if name in errors:
            continue
        label = f"[{number}/{len(queue)}] {name}" + (f", seed {trial.seed}" if several_seeds else "")
        try:
            done = saved_step(trial)
            with nullcontext() if quiet else progress(trial, label, say):
                train(trial)
            runs[trial.folder] = run = Run.read(trial.folder)
        except (UserError, RunError) as error:
            errors[name] = str(error)
            say(f"{label}: failed: {gist(str(error))}")
            continue
        history = "finished earlier" if done >= len(run.loss) else f"resumed at step {done}" if done else "finished"
        say(f"{label}: {history}, loss {run.loss[-1]:.4f}")
    return runs


def _outcome(
    variant: Variant, trials: Sequence[Trial], runs: dict[Path, Run], errors: dict[str, str]
) -> tuple[Result, list[Run]]:
    folders = [str(trial.folder) for trial in trials if trial.folder.exists()]
    if variant.name in errors:
        return Result(variant.name, variant.shown, "failed" if trials else "refused", errors[variant.name], folders), []
    return Result(variant.name, variant.shown, "finished", None, folders), [runs[trial.folder] for trial in trials]


def _report(comparison: Comparison, out: Path, *, quiet: bool) -> Comparison:
    write_report(comparison, out)
    if not quiet:
        print_table(comparison)
        LineReporter().note(f"The report is {out / 'report.html'}, with report.md, report.png and report.json.")
    return comparison
