import json
from types import SimpleNamespace

import pytest
from tokenizers import processors

from tests.support.data import write_tokenizer
from turnout import UserError
from turnout.data.agreement import agreed_tokenizer
from turnout.data.tokenizer import load_tokenizer
from turnout.recipe.recipe import load_recipe


@pytest.fixture
def tokenizer(tmp_path):
    theirs = write_tokenizer(tmp_path / "tokenizer.json")
    theirs.post_processor = processors.TemplateProcessing("<unk> $A", special_tokens=[("<unk>", 0)])
    theirs.save(str(tmp_path / "tokenizer.json"))
    return load_tokenizer(tmp_path)


def agreed(*overrides, model=None, prepared=()):
    node = SimpleNamespace(origin=SimpleNamespace(label="the test"))
    sources = [SimpleNamespace(recorded_tokenizer=lambda each=each: each) for each in prepared]
    entries = [SimpleNamespace(key="data.train", node=node, source=source) for source in sources]
    return agreed_tokenizer(load_recipe("base", overrides), entries, model)


def test_the_start_token_follows_the_recipe_then_prepared_data_then_the_model(tmp_path, tokenizer):
    off, named = tokenizer.with_start(False), f"data.tokenizer={tmp_path}"
    assert agreed(named).start == agreed("data.start_token=true", model=off).start == (0,)
    assert agreed(model=off, prepared=[tokenizer]).start == (0,)
    assert agreed(named, "data.start_token=false").start == agreed(named, prepared=[off]).start == ()
    assert agreed(named, model=off).start == agreed(model=tokenizer, prepared=[off]).start == ()


def test_data_that_starts_otherwise_is_refused(tokenizer):
    off = tokenizer.with_start(False)
    for wanted, prepared in (("true", [off]), ("false", [tokenizer]), ("auto", [tokenizer, off])):
        with pytest.raises(UserError, match=r"data\.start_token.*Prepare all the data alike"):
            agreed(f"data.start_token={wanted}", prepared=prepared)


def test_prepared_data_may_lack_added_tokens_but_must_end_documents_alike(tmp_path, tokenizer):
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"pad_token": "<pad>"}))
    assert agreed(f"data.tokenizer={tmp_path}", prepared=[tokenizer]).vocab_size == tokenizer.vocab_size + 1
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<unk>"}))
    with pytest.raises(UserError, match="end documents with different tokens"):
        agreed(f"data.tokenizer={tmp_path}", prepared=[tokenizer])
