import pytest

from turnout.base.redaction import redact


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("Denied (https://host/a.bin?Signature=a%2Fb&x=1). Check it.", "Denied (https://host/a.bin). Check it."),
        ("data.train='http://host:9000/a?token=x'", "data.train='http://host:9000/a'"),
        ("s3://key:pass/word@bucket/run", "s3://bucket/run"),
        ("hf://datasets/owner/name@main/shard-?.bin", "hf://datasets/owner/name@main/shard-?.bin"),
        ("Is runs/first there?", "Is runs/first there?"),
    ],
)
def test_passwords_and_queries_go_and_all_else_stays(text, shown):
    assert redact(text) == shown
