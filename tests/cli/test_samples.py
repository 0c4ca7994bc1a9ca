import json

import pytest

from tests.support.commands import turnout
from turnout.cli.samples import samples


@pytest.fixture
def recipe(tmp_path):
    """101 samples of two bytes."""
    (tmp_path / "a.txt").write_text("a\x1bbc" * 50 + "xyz")
    (tmp_path / "r.yaml").write_text(
        "model: {seq_len: 2}\ndata: {train: a.txt, shuffle: false}\npartitioner: {num_canonical_nodes: 2}\n"
    )
    return str(tmp_path / "r.yaml")


def test_json_has_the_ids_of_each_data_rank(recipe):
    result = turnout(
        "samples", recipe, "--step", 5, "--nodes", 3, "--nproc", 2, "--initial-nodes", 2, "--json", fresh=True
    )
    assert json.loads(result.stdout) == {"ids": [[24, 26], [28, 25], [27, 29], [74, 76], [78, 75], [77, 79]]}


def test_ranks_that_share_samples_are_one_data_rank(recipe, capsys):
    samples(recipe, 1, ["train.global_batch=4", "mesh.cp=2", "model.seq_len=4"], nodes=2, nproc=2, as_json=True)
    assert json.loads(capsys.readouterr().out) == {"ids": [[0, 1], [25, 26]]}


def test_text_is_shown_as_text_and_never_as_terminal_codes(recipe, capsys):
    samples(recipe, 2, ["train.global_batch=2"], nodes=2, text=True)
    lines = ["node 0, data rank 0: 1", "  1: 'bca'", "node 1, data rank 1: 51", "  51: 'bca'"]
    assert capsys.readouterr().out.splitlines() == lines
    samples(recipe, 1, ["train.global_batch=1"], text=True)
    assert r"'a\x1bb'" in capsys.readouterr().out
