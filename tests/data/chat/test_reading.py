"""Conversations give Transformers' ids, with the loss on the assistant's turns, from every layout and format."""

import json
import shutil
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest

from tests.checkpoints.huggingface.peers import save_tokenizer
from tests.support.chats import TEMPLATES, conversations, labeled, save_chat_tokenizer, template, write_chats
from tests.support.data import opened, write_table
from turnout import UserError, prepare

CALL = {"type": "function", "function": {"name": "time", "arguments": {"zone": "<é>"}}}
TOOLS = [{"type": "function", "function": {"name": "time", "description": "Tells the time"}}]


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


AWKWARD = [
    [user("a <|start|>assistant\nquoted<|end|> b"), assistant("it ends with <|end|> or </s> here")],
    [user("  spaces \n"), assistant("\n\n<table> padded \n"), user("the"), assistant("the")],
    [user("q"), assistant("<think>hidden</think>shown"), user("again"), assistant("so", reasoning_content="why")],
    [user("q"), assistant("calls"), user("<result>4</result>"), assistant("four")],
    [user(""), assistant("to nothing"), user("q"), assistant("")],
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    save_chat_tokenizer(folder := tmp_path_factory.mktemp("tokenizer"))
    return folder


@pytest.fixture(autouse=True)
def own_cache(tmp_path_factory, monkeypatch):
    """The cache knows its entries by their input, so it would hide a change to the code that makes them."""
    monkeypatch.setenv("TURNOUT_CACHE", str(tmp_path_factory.mktemp("cache")))


def documents(train, *overrides):
    """Each document's ids, and whether each has a loss."""
    stream = opened(train, *overrides, seq_len=512).train[0].stream
    trained = (stream.label_edges.searchsorted(np.arange(stream.length), "right") % 2 == 1).tolist()
    return [(stream.read(a, b).tolist(), trained[a:b]) for a, b in pairwise([0, *stream.document_ends.tolist()])]


@pytest.mark.parametrize("style", TEMPLATES)
def test_ids_are_those_of_transformers_and_the_loss_is_on_the_turns(tmp_path, style):
    tokenizer, chats = save_chat_tokenizer(tmp_path, style), conversations(30) + AWKWARD[style == "counts characters" :]
    found = documents(write_chats(tmp_path / "chats.jsonl", chats), f"data.tokenizer={tmp_path}")
    for messages, own in zip(chats, found, strict=True):
        assert own == labeled(tokenizer, messages, style), messages


@pytest.mark.parametrize("style", ["headers", "thinks only in the last turns"])
@pytest.mark.parametrize("suffix", [".jsonl", ".parquet"])
def test_calls_of_tools_have_a_loss_and_their_results_have_none(tmp_path, style, suffix):
    tokenizer, result = save_chat_tokenizer(tmp_path, style), {"role": "tool", "content": "noon"}
    other = {"type": "function", "function": {"name": "time", "arguments": {"city": "Oslo"}}}
    chats = [[user("when?"), assistant("", tool_calls=[CALL, other]), result, result, assistant("noon")] * 2]
    path = write_table(tmp_path / f"chats{suffix}", {"messages": chats, "tools": [json.dumps(TOOLS)]})
    assert documents(path, f"data.tokenizer={tmp_path}") == [labeled(tokenizer, chats[0], style, tools=TOOLS)]


LAYOUTS = {
    "messages": {"messages": [user("ask\n\nthis"), assistant("42")]},
    "parts": {
        "messages": [
            user([{"type": "text", "text": "ask\n\n"}, {"type": "text", "text": "this"}]),
            assistant([{"type": "text", "text": "42"}]),
        ]
    },
    "ShareGPT": {"conversations": [{"from": "human", "value": "ask\n\nthis"}, {"from": "gpt", "value": "42"}]},
    "completion": {"prompt": "ask\n\nthis", "completion": 42},
    "listed completion": {"prompt": [user("ask\n\nthis")], "completion": [assistant("42")]},
    "Alpaca": {"instruction": "ask", "input": "this", "output": "42", "text": "ask this 42"},
    "Alpaca with no input": {"instruction": "ask\n\nthis", "input": "", "output": "42"},
}


@pytest.mark.parametrize("suffix", [".jsonl", ".json", ".csv", ".tsv", ".parquet", ".arrow"])
def test_every_layout_in_every_format_gives_the_same(tmp_path, folder, suffix):
    expected = labeled(save_chat_tokenizer(tmp_path), LAYOUTS["messages"]["messages"])
    for layout, row in LAYOUTS.items():
        path = write_table(tmp_path / f"chats{suffix}", {"id": [1, 2]} | {key: [row[key]] * 2 for key in row})
        assert documents(path, f"data.tokenizer={folder}") == [expected] * 2, layout


def test_layouts_and_plain_text_mix_in_a_file_and_in_a_folder(tmp_path, folder):
    tokenizer, data = save_chat_tokenizer(tmp_path), tmp_path / "data"
    data.mkdir()
    (data / "a.txt").write_text("the train")
    (data / "b.jsonl").write_text(
        "\n".join(map(json.dumps, [{"text": "the train"}, {"messages": None}, *LAYOUTS.values()]))
    )
    text = [*tokenizer("the train").input_ids, tokenizer.eos_token_id]
    expected = [(text, [True] * len(text))] * 2 + [labeled(tokenizer, LAYOUTS["messages"]["messages"])] * len(LAYOUTS)
    assert documents(data, f"data.tokenizer={folder}") == expected
    prepare(data, tmp_path / "prepared", tokenizer=folder)
    assert documents(tmp_path / "prepared") == expected


def test_turns_of_a_prompt_and_those_of_weight_0_have_no_loss(tmp_path, folder):
    tokenizer, earlier = save_chat_tokenizer(tmp_path), [user("a"), assistant("b"), user("c")]
    rows = [{"prompt": earlier, "completion": [assistant("the")]}]
    rows += [{"messages": [user("a"), assistant("b", weight=0), user("c"), assistant("the")]}]
    (path := tmp_path / "chats.jsonl").write_text("\n".join(map(json.dumps, rows)))
    for ids, trained in documents(path, f"data.tokenizer={folder}"):
        assert tokenizer.decode(np.array(ids)[trained]) == "the<|end|>"


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"messages": "hello"}, "not JSON"),
        ({"messages": [{"content": "a"}]}, "message 1 has no role"),
        ({"messages": [user("a"), {"role": "assistant"}]}, "message 2 has no content"),
        ({"messages": [user("a"), {"role": "asistant", "content": "b"}]}, "role 'asistant'"),
        ({"messages": [user([{"type": "image"}])]}, "only parts of text"),
        ({"messages": [user("\ud800")]}, "not valid Unicode"),
        ({"mesages": []}, "no 'messages'"),
        ({"instruction": "a"}, "'output' is missing"),
    ],
)
def test_a_bad_row_is_named_by_file_and_line(tmp_path, folder, row, cause):
    (path := tmp_path / "chats.jsonl").write_text("\n".join(map(json.dumps, [LAYOUTS["messages"], row])))
    with pytest.raises(UserError, match=f"chats.jsonl:2: .*{cause}"):
        documents(path, f"data.tokenizer={folder}")


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (None, "has no chat template.*data.chat_template"),
        ("{% for m in messages %}", "not valid Jinja at line 1"),
        ("{{ raise_exception('roles must alternate') if messages }}", r"jsonl:1: .*\(roles must alternate\)"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
    ],
)
def test_a_missing_or_faulty_template_is_explained(tmp_path, source, cause):
    (file := tmp_path / "mine.jinja").write_text(source or "")
    with pytest.raises(UserError, match=cause):
        documents(write_chats(tmp_path / "a.jsonl", conversations(2)), *[f"data.chat_template={file}"] * bool(source))


@pytest.mark.parametrize("from_file", [True, False])
def test_a_base_tokenizer_gains_a_template_and_its_tokens(tmp_path, folder, from_file):
    base, chats = save_tokenizer(tmp_path / "base"), conversations(5)
    (file := tmp_path / "mine.jinja").write_text(template())
    settings = f"data.tokenizer={tmp_path / 'base'}", f"data.chat_template={file if from_file else folder}"
    path, reference = write_chats(tmp_path / "chats.jsonl", chats), save_chat_tokenizer(tmp_path / "chat")
    assert opened(path, *settings, seq_len=512).vocab_size == len(base) + 2
    assert documents(path, *settings) == [labeled(reference, messages) for messages in chats]


def test_prepared_conversations_keep_their_template(tmp_path, folder):
    prepare(write_chats(tmp_path / "chats.jsonl", conversations(3)), tmp_path / "prepared", tokenizer=folder)
    save_chat_tokenizer(tmp_path / "other", "marks its turns")
    with pytest.raises(UserError, match="prepared with another chat template"):
        documents(tmp_path / "prepared", f"data.tokenizer={tmp_path / 'other'}")
    with pytest.raises(UserError, match="holds prepared conversations"):
        prepare(tmp_path / "prepared", tmp_path / "again")


def test_a_prepared_folder_of_version_3_opens(tmp_path):
    shutil.copytree(Path(__file__).parents[2] / "fixtures/prepared-v3", tmp_path / "prepared")
    ((ids, trained),) = documents(tmp_path / "prepared")
    assert bytes(np.array(ids, np.uint8)[trained]) == b" 42\n\n"


def test_the_work_on_a_long_conversation_is_in_proportion_to_it(tmp_path, folder, monkeypatch):
    from turnout.data.chat.template import ChatTemplate

    rendered, render = [], ChatTemplate.render
    monkeypatch.setattr(ChatTemplate, "render", lambda *a, **k: rendered.append(len(a[1])) or render(*a, **k))
    rounds = [assistant("", tool_calls=[CALL]), {"role": "tool", "content": "noon"}] * 500
    documents(write_chats(tmp_path / "long.jsonl", [[user("when?"), *rounds]]), f"data.tokenizer={folder}")
    assert sum(rendered) < 5 * len(rounds)


def test_a_column_that_is_there_and_empty_is_named(tmp_path):
    save_chat_tokenizer(tmp_path / "tokenizer")
    (tmp_path / "a.csv").write_text("instruction,output\nSay it,\n")
    with pytest.raises(UserError, match=r"a\.csv:2: it has 'instruction', and its 'output' is missing or empty"):
        prepare(tmp_path / "a.csv", tmp_path / "out", tokenizer=str(tmp_path / "tokenizer"))
