import shutil
import warnings
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import torch

import turnout
from tests.checkpoints.huggingface.peers import IDS, peer_greedy, save_peer, save_tokenizer, train_run
from tests.support import commands
from tests.support.models import LLAMA, relative_error
from turnout import UserError
from turnout.model.generation.decoding import CachedDecoder, ReplayingDecoder, choose_decoder

PLUGIN = Path(__file__).with_name("blocks.py")
WINDOWED = LLAMA | {"n_layers": 3, "window": [7, 200, None], "qk_norm": "head", "head_dim": 12, "rope_fraction": 0.5}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Learned positions for 16 tokens, dropout, and far more rows than the tokenizer has ids."""
    return train_run(tmp_path_factory.mktemp("run"), "optimizer.lr=1e-6", model={"vocab_size": 1000, "dropout": 0.5})


def greedy_without_cache(model, ids, count):
    ids = list(ids)
    for _ in range(count):
        ids.append(int(model.logits(ids)[-1, :256].argmax()))
    return ids[-count:]


@pytest.fixture(
    scope="module", params=[{}, LLAMA | {"n_kv_heads": 2, "bias": True}, WINDOWED], ids=["gpt2", "llama", "windows"]
)
def long_run(request, tmp_path_factory):
    model = request.param | {"n_heads": 4, "seq_len": 300}
    return train_run(tmp_path_factory.mktemp("long"), "train.global_batch=1", model=model)


@pytest.mark.parametrize(("block", "kind"), [("standard", CachedDecoder), ("optimized", ReplayingDecoder)])
@pytest.mark.parametrize("precision", ["{dtype: fp32}", *(f"{{name: {p}, dtype: bf16}}" for p in ("full", "pure"))])
def test_token_by_token_gives_the_logits_of_the_whole_sequence(long_run, block, kind, precision):
    model = turnout.load_model(long_run, f"block={block}", f"precision={precision}")
    decoder, ends = (
        choose_decoder(model._network, cached=True)(300),
        [1, 2, 3, 126, 127, 128, 129, 130, 255, 256, 257, 299, 300],
    )
    assert type(decoder) is kind
    windows = [min(300, model.shape.window_of(layer) or 300) for layer in range(model.shape.n_layers)]
    # The second sequence finds the cache and the recordings of the first.
    for ids in torch.randint(256, (2, 300), generator=torch.Generator().manual_seed(0)).tolist():
        with torch.inference_mode():
            found = [decoder.next_logits(ids[:end], seen).clone() for seen, end in pairwise([0, *ends])]
        for logits, expected in zip(found, model.logits(ids)[[end - 1 for end in ends]], strict=True):
            assert relative_error(logits, expected) < (1e-5 if "fp32" in precision else 0.03)
    assert [keys.shape[1] for keys, _ in decoder.store._layers.values()] == windows


def test_a_seed_repeats_a_sample_and_no_id_outside_the_tokenizer_is_in_it(run):
    model = turnout.load_model(run)
    first, again, other, free = (list(model.sample([1], max_tokens=50, seed=seed)) for seed in (0, 0, 1, None))
    assert len(list(model.sample([1], max_tokens=0))) == 0
    assert first == again != other != free != first
    assert max(first + other + free) < 256 <= model.logits(first[:16]).argmax(1).max()


def test_samples_may_be_drawn_side_by_side_and_leave_autograd_on(run):
    model = turnout.load_model(run)
    apart = [list(model.sample(ids, max_tokens=8, seed=0)) for ids in (IDS[:2], IDS[2:6])]
    together = zip(*(model.sample(ids, max_tokens=8, seed=0) for ids in (IDS[:2], IDS[2:6])), strict=True)
    assert [(*pair, torch.is_grad_enabled()) for pair in together] == [(*p, True) for p in zip(*apart, strict=True)]


def test_text_goes_on_past_the_window_from_its_latest_tokens(run):
    model = turnout.load_model(run)
    made = list(model.sample(IDS[:10], max_tokens=40, temperature=0))
    assert len(made) == 40
    assert made[:7] == greedy_without_cache(model, IDS[:10], 7)
    assert made[7:12] == greedy_without_cache(model, (IDS[:10] + made[:7])[-12:], 5)

    with pytest.warns(UserWarning, match="sees the last 16"):
        assert list(model.sample([9] * 99 + IDS, max_tokens=1, temperature=0)) == greedy_without_cache(model, IDS, 1)
    assert len(list(turnout.load_model(run, "model.seq_len=1").sample([5], max_tokens=4))) == 4
    with pytest.raises(UserError, match="16 learned positions"):
        turnout.load_model(run, "model.seq_len=17")


def test_an_imported_model_gets_its_start_token_and_stops_at_its_end_token(tmp_path):
    peer, tokenizer = save_peer(tmp_path, "llama", vocab_size=270), save_tokenizer(tmp_path, starts=True)
    model = turnout.load_model(tmp_path, "device=cpu")
    for prompt in ("the train", ""):
        expected = tokenizer.decode(peer_greedy(peer, tokenizer.encode(prompt), 12))
        assert model.generate(prompt, max_tokens=12, temperature=0, ignore_eos=True) == expected

    options = {"max_tokens": 400, "temperature": 100, "seed": 2}
    before, end, _ = model.generate("a", ignore_eos=True, **options).partition("</s>")
    assert end and model.generate("a", **options) == before


def test_a_run_on_bare_token_files_asks_for_its_tokenizer(tmp_path):
    np.save(tmp_path / "ids.npy", np.arange(1000, dtype=np.uint16) % 100)
    run = train_run(tmp_path, data={"train": "ids.npy"})
    with pytest.raises(UserError, match=r"data\.tokenizer=NAME"):
        turnout.generate(run, prompt="A")
    with pytest.warns(UserWarning, match="the model only 100"):
        model = turnout.load_model(run, "data.tokenizer=bytes")
    assert len(model.generate("A", max_tokens=5)) == 5
    with pytest.raises(UserError, match="has the id 122"):
        model.generate("z")


def test_refuses_what_it_cannot_use(run):
    with pytest.raises(UserError, match=r"data\.val: this command cannot apply it"):
        turnout.generate(run, "data.val=held_out.txt")
    with pytest.raises(UserError, match="not valid UTF-8"):
        turnout.generate(run, prompt="caf\udce9")


@pytest.mark.parametrize("taps", [1, 3])
def test_a_third_party_block_is_cached_only_where_that_is_right(tmp_path, taps):
    run = train_run(tmp_path, plugins=[str(PLUGIN)], block={"name": "one_head", "width": 24, "taps": taps})
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = turnout.load_model(run, f"plugins={PLUGIN}")
    assert any("key-value cache" in str(warning.message) for warning in caught) == (taps > 1)
    assert list(model.sample(IDS[:4], max_tokens=12, temperature=0)) == greedy_without_cache(model, IDS[:4], 12)
    with pytest.raises(UserError, match="no Transformers architecture is known"):
        turnout.export(run, tmp_path / "out")


def test_a_checkpoint_alone_runs_no_code(tmp_path):
    run = train_run(tmp_path, plugins=[str(shutil.copy(PLUGIN, tmp_path / "mine.py"))], block="one_head")
    result = commands.turnout("generate", run, env={"PLUGIN_MARK": str(tmp_path / "mark")}, status=2)
    assert f"""name them again: 'plugins=["{tmp_path / "mine.py"}"]'""" in result.stderr
    assert not (tmp_path / "mark").exists()


def test_the_command_prints_the_prompt_and_the_sample_as_text_alone(run):
    options = {"max_tokens": 300, "temperature": 50, "top_k": 250, "top_p": 0.99, "seed": 3}
    flags = [f"--{key.replace('_', '-')}={value}" for key, value in options.items()]
    printed = commands.turnout("generate", run, "--prompt", "[b]é\x1b[2J", *flags, fresh=True).stdout
    text = turnout.generate(run, prompt="[b]é\x1b[2J", **options)
    assert "\x1b" in text
    assert printed == turnout.base.terminal.printable("[b]é\x1b[2J" + text) + "\n"
    assert printed.startswith("[b]é\\x1b[2J")
