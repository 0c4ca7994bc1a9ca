import json
import re
import shutil
import threading
import time
from itertools import count

import numpy as np
import pytest

import turnout
from tests.support.commands import losses, read_metrics
from tests.support.commands import turnout as command
from tests.support.store import SECRET
from turnout import RunError, UserError
from turnout.base import locks, requests
from turnout.base.claims import claimed
from turnout.base.storage import any_path


def train(recipe, *overrides, **options):
    return turnout.train(recipe, *overrides, quiet=True, **options)


def fetched(bucket, tmp_path, name="run"):
    shutil.rmtree(copy := tmp_path / "copy", ignore_errors=True)
    bucket.files.get(bucket / name, str(copy), recursive=True)
    return copy


def saved_steps(bucket):
    return sorted({int(key.partition("/")[0].removeprefix("step-")) for key in bucket.keys("run/checkpoints")})


def test_a_run_resumes_on_another_mesh_with_no_local_file_left(bucket, recipe, tmp_path):
    train(recipe)
    settings = recipe, f"run_dir={bucket / 'run'}", "checkpoint.every=2", "checkpoint.keep=2"
    train(*settings, "train.stop_at=3", nproc=2)
    for name in ("staging", "text"):
        shutil.rmtree(tmp_path / "cache" / name)
    summary = train(*settings)
    assert summary.finished and str(summary.run_dir) == bucket / "run"
    np.testing.assert_allclose(losses(fetched(bucket, tmp_path)), losses(tmp_path / "run"), rtol=1e-5)
    assert saved_steps(bucket) == [6, 8]
    assert not [
        path for path in (tmp_path / "copy").rglob("*.*") if path.is_file() and SECRET.encode() in path.read_bytes()
    ]


def test_every_command_takes_a_url(bucket, recipe, tmp_path):
    run, validation = bucket / "run", "data.val_fraction=0.1"
    turnout.prepare(bucket.put(tmp_path / "corpus.txt"), bucket / "tokens")
    command("train", recipe, validation, f"run_dir={run}", f"data.train={bucket / 'tokens'}", "train.stop_at=4")
    train(recipe, validation)
    train(recipe, f"branch_from={run}", f"run_dir={bucket / 'branch'}", validation)
    assert losses(fetched(bucket, tmp_path, "branch"))[-4:] == pytest.approx(losses(tmp_path / "run")[-4:])

    run = bucket / "branch"
    assert turnout.evaluate(run).val_loss == pytest.approx(turnout.evaluate(tmp_path / "run").val_loss)
    assert "MB" in command("export", run, bucket / "model").stdout
    texts = {
        turnout.load_model(model).generate("the", temperature=0) for model in (tmp_path / "run", run, bucket / "model")
    }
    assert len(texts) == 1
    with pytest.raises(UserError, match="nothing is overwritten"):
        turnout.export(run, bucket / "model")

    for name, origin in [("of-run", run), ("of-export", bucket / "model")]:
        train(recipe, f"model.init_from={origin}", "train.steps=1", f"run_dir={tmp_path / name}")
    assert losses(tmp_path / "of-run") == pytest.approx(losses(tmp_path / "of-export"))

    command("compare", tmp_path / "run", run, "--out", bucket / "report")
    assert len(json.loads(bucket.files.cat(bucket / "report/report.json"))["variants"]) == 2


def test_a_comparison_trains_into_a_bucket_and_keeps_what_is_finished(bucket, recipe):
    for _ in range(2):
        bucket.proxy.reset()
        assert not turnout.compare(recipe, vary=["seed=1,2"], out=bucket / "study", quiet=True).failed
    assert not [request for request in bucket.proxy.requests if request.method == "PUT" and "/runs/" in request.path]


def test_faults_in_every_third_request_change_nothing(bucket, recipe, tmp_path):
    train(recipe)
    url, numbers, faults = bucket.put(tmp_path / "corpus.txt"), count(), [503, "cut", "lose", 500, "drop"]
    seen = set()

    def fault(request):  # No request fails twice, since the clients' pauses would make the test slow.
        if (number := next(numbers)) % 3 == 0 and (key := (request.method, request.path)) not in seen:
            seen.add(key)
            return faults[number // 3 % len(faults)]
        return None

    bucket.proxy.fault = fault
    for stop in (4, 8):
        train(recipe, f"data.train={url}", f"run_dir={bucket / 'run'}", f"train.stop_at={stop}")
    assert len(seen) > 2 * len(faults)
    assert read_metrics(fetched(bucket, tmp_path)) == read_metrics(tmp_path / "run")


def test_an_outage_longer_than_the_clients_retries_delays_a_save(bucket, recipe, monkeypatch):
    monkeypatch.setattr("s3fs.S3FileSystem.retries", 1)
    monkeypatch.setattr(requests, "FIRST_SECONDS", 0)
    refusals = count()
    bucket.proxy.fault = lambda request: 503 if "manifest" in request.path and next(refusals) < 7 else None
    assert train(recipe, f"run_dir={bucket / 'run'}").finished
    assert saved_steps(bucket) == [8]


def test_an_upload_without_a_manifest_is_no_checkpoint_and_is_cleared(bucket, recipe, tmp_path):
    settings = recipe, f"run_dir={bucket / 'run'}", "checkpoint.every=2"
    bucket.proxy.fault = lambda asked: 403 if asked.method == "PUT" and re.search("[^2]/manifest", asked.path) else None
    with pytest.raises(RunError, match=r"Could not save.*denied"):
        train(*settings)
    assert saved_steps(bucket)[:2] == [2, 4]
    bucket.files.call_s3("create_multipart_upload", Bucket=bucket.name, Key="run/checkpoints/step-4/rank-1")
    bucket.proxy.reset()
    train(*settings, "train.stop_at=3")
    assert saved_steps(bucket) == [2, 3]
    assert not bucket.files.list_multipart_uploads(bucket.name)
    assert len(losses(fetched(bucket, tmp_path))) == 3


def test_a_second_launch_on_a_live_run_is_refused(bucket, recipe, monkeypatch):
    monkeypatch.setattr(locks, "LEASE_SECONDS", 20)
    with claimed(any_path(bucket / "run/.lock"), 0.5), pytest.raises(UserError, match="in use by another process"):
        train(recipe, f"run_dir={bucket / 'run'}")


def test_a_dead_launchs_claim_runs_out(bucket, recipe, monkeypatch):
    monkeypatch.setattr(locks, "LEASE_SECONDS", 0.5)
    bucket.files.pipe(bucket / "run/.lock/00000007", b"never renewed")
    assert train(recipe, f"run_dir={bucket / 'run'}").finished


def test_a_launch_that_lost_its_claim_commits_nothing(bucket, recipe):
    def take_over(request):
        if request.method == "PUT" and "4/rank-" in request.path:
            bucket.files.pipe(bucket / "run/.lock/00000002", b"the successor")

    bucket.proxy.fault = take_over
    with pytest.raises(RunError, match="another launch has taken the run folder over"):
        train(recipe, f"run_dir={bucket / 'run'}", "checkpoint.every=2")
    assert [key for key in bucket.keys("run/checkpoints") if "manifest" in key] == ["step-000002/manifest.json"]


def test_one_of_many_simultaneous_claims_wins(bucket):
    winners, decided = [], threading.Barrier(6)

    def compete():
        try:
            with claimed(any_path(bucket / "lock"), 2):
                winners.append(time.monotonic())
                decided.wait()
        except TimeoutError:
            decided.wait()

    threads = [threading.Thread(target=compete) for _ in range(6)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(winners) == 1


@pytest.mark.parametrize(
    ("setting", "fault", "message"),
    [
        ("run_dir={bucket}/run", 403, "is denied"),
        ("data.train={bucket}/*.bin", 403, "is denied"),
        ("run_dir={bucket}/run", "unconditional", "ignores conditional writes"),
        ("run_dir={bucket}-missing/run", None, "bucket does not exist"),
        ("data.train={bucket}-missing/*.bin", None, "bucket does not exist"),
        ("data.train={bucket}/*.bin", None, "no file"),
        ("run_dir=s4://bucket/run", None, "No back end reads s4"),
        ("run_dir=s3://key:pass/word@bucket/run", None, "^(?!.*word).*credentials in it"),
    ],
)
def test_mistakes_are_named_before_training(bucket, recipe, tmp_path, setting, fault, message):
    bucket.proxy.fault = lambda _: fault
    with pytest.raises(UserError, match=message):
        train(recipe, setting.format(bucket=f"s3://{bucket.name}"))
    assert not bucket.keys("run") and not (tmp_path / "run").exists()


def test_a_missing_extra_is_named(bucket, recipe, tmp_path):
    (tmp_path / "s3fs.py").write_text("raise ImportError")
    result = command("train", recipe, f"run_dir={bucket / 'run'}", env={"PYTHONPATH": str(tmp_path)}, status=2)
    assert "Install Turnout's `s3` extra" in result.stderr
