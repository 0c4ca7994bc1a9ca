from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import turnout
from tests.checkpoints.huggingface.peers import train_run
from tests.support.models import LLAMA, relative_error
from turnout.model.generation import batching, scoring

PLUGIN = f"plugins={Path(__file__).with_name('blocks.py')}"
MODELS = {
    "gpt2": ({}, ()),
    "windows": (LLAMA | {"n_heads": 4, "n_kv_heads": 2, "window": [3, None]}, ()),
    "outside block": ({}, (PLUGIN, "block=one_head")),
    "convolution": ({}, (PLUGIN, "block={name: one_head, taps: 3}")),
}
# Few ids, so that sequences share prefixes, and more tokens than the window of 16.
ids = st.lists(st.integers(0, 2), min_size=1, max_size=12)
pytestmark = pytest.mark.filterwarnings("ignore:The block gives other logits")


@pytest.fixture(scope="module", params=MODELS)
def model(request, tmp_path_factory):
    sizes, overrides = MODELS[request.param]
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(scoring._CHUNK_TOKENS, "cpu", 7)
        patch.setitem(batching._ROWS, "cpu", 3)
        yield turnout.load_model(train_run(tmp_path_factory.mktemp("run"), *overrides, model=sizes), *overrides[:1])


@settings(max_examples=15)
@given(st.lists(st.tuples(ids, ids), max_size=8))
def test_scores_are_those_of_each_pair_alone(model, pairs):
    likeliest = [(context, [int(model.logits(context)[-1].argmax())]) for context, _ in pairs[:1]]
    for (context, continuation), score in zip(pairs + likeliest, model.score(pairs + likeliest), strict=True):
        logits = model.logits((context + continuation)[-17:-1])[-len(continuation) :].double().log_softmax(1)
        expected = logits[range(len(continuation)), continuation].sum()
        assert score == (pytest.approx(float(expected), abs=1e-4), logits.argmax(1).tolist() == continuation)


def test_a_continuation_longer_than_the_window_is_scored_in_pieces(model):
    text = list(range(40))
    whole, empty, *pieces = model.score(
        [(text[:a], text[a:b]) for a, b in ((2, 40), (2, 2), (2, 18), (18, 34), (34, 40))]
    )
    assert whole.log_probability == pytest.approx(sum(piece.log_probability for piece in pieces))
    assert empty == (0, True)


@settings(max_examples=10)
@given(st.lists(ids, max_size=8))
def test_a_batch_continues_each_prompt_as_it_would_be_continued_alone(model, prompts):
    made = model.sample_all(prompts, lambda ids: ids[-1] % 4 == 0, max_tokens=6, temperature=0)
    for prompt, found in zip(prompts, made, strict=True):
        alone = list(model.sample(prompt, max_tokens=6, temperature=0))
        assert found == alone[: next((n for n, token in enumerate(alone, 1) if token % 4 == 0), 6)]


def test_the_module_gives_logits_and_gradients_and_its_hooks_steer_generation(tmp_path):
    model = turnout.load_model(train_run(tmp_path))
    tokens, plain = torch.arange(24).view(2, 12), model.generate("the", max_tokens=8, temperature=0)
    logits = model.module.requires_grad_()(tokens)
    assert relative_error(logits[1], model.logits(tokens[1].tolist())) < 1e-5
    logits.square().mean().backward()
    assert model.module.get_parameter("blocks.0.mlp.up.weight").grad.any()
    with model.module.blocks["1"].register_forward_hook(lambda module, inputs, x: -x):
        steered = list(model.sample([1], max_tokens=8, temperature=0))
        assert model.logits([1, *steered[:-1]]).argmax(1).tolist() == steered
        assert model.generate("the", max_tokens=8, temperature=0) != plain
    assert model.generate("the", max_tokens=8, temperature=0) == plain
