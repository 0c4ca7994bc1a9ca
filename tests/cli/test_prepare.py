import signal
import subprocess
import time

import pytest

from tests.support.commands import TURNOUT, turnout
from tests.support.data import all_tokens, opened, prose, write_jsonl, write_tokenizer
from turnout import UserError


def test_prepare_reports_what_it_wrote_and_what_it_left_out(tmp_path):
    (tmp_path / "é 1.jsonl").write_bytes('{"body": "café"}\r\n{"body": ""}'.encode("cp1252"))
    result = turnout("prepare", "é *", "--out", "le dossier", "--field", "body", "--encoding", "cp1252", cwd=tmp_path)
    assert "le dossier: 5 tokens in 1 document(s) from 1 file(s), tokenizer bytes" in result.stdout
    assert "Left out 1 empty document" in result.stdout
    assert bytes(all_tokens(tmp_path / "le dossier")).decode() == "café"


def test_a_bad_line_exits_with_2_and_no_traceback(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "a"}\n{"text": b}\n')
    result = turnout("prepare", "a.jsonl", "--out", "out", cwd=tmp_path, status=2)
    assert result.stderr.startswith("Error: a.jsonl:2: this is not JSON")


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT])
def test_an_interrupted_run_never_looks_complete_and_can_be_run_again(tmp_path, stop):
    write_tokenizer(tmp_path / "tokenizer.json")
    write_jsonl(tmp_path / "a.jsonl", [prose(1000)] * 5000)
    arguments = ["prepare", "a.jsonl", "--out", "out", "--tokenizer", "tokenizer.json"]
    with subprocess.Popen([*TURNOUT, *arguments], cwd=tmp_path) as process:
        while process.poll() is None and not (tmp_path / "out/tokens.raw").exists():
            time.sleep(0.005)
        process.send_signal(stop)
    with pytest.raises(UserError, match="is incomplete" if stop == signal.SIGKILL else "does not exist"):
        opened(tmp_path / "out")
    write_jsonl(tmp_path / "a.jsonl", ["the train"])
    turnout(*arguments, cwd=tmp_path, fresh=True)
    assert (
        opened(tmp_path / "out", seq_len=1).tokenizer.decode(all_tokens(tmp_path / "out")) == "the train<|endoftext|>"
    )
