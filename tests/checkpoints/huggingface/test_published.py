"""Real models from the Hugging Face Hub. These download 1 GB, so they run only with TURNOUT_TEST_HUB=1."""

import os

import pytest
import transformers

import turnout
from tests.checkpoints.huggingface.peers import load_peer, peer_greedy, peer_logits
from tests.support.models import relative_error

pytestmark = pytest.mark.skipif(not os.environ.get("TURNOUT_TEST_HUB"), reason="set TURNOUT_TEST_HUB=1 to download")

PROMPT = "In 1832, a naïve engineer built the first railway turnout. It"


@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M", "EleutherAI/pythia-70m"])
def test_gives_the_logits_and_greedy_continuation_of_transformers(name):
    peer, tokenizer = load_peer(name), transformers.AutoTokenizer.from_pretrained(name)
    ids, long = tokenizer.encode(PROMPT), tokenizer.encode(PROMPT * 8)
    expected, text = peer_logits(peer, long), tokenizer.decode(peer_greedy(peer, ids, 32))
    for kernels in ("reference", "auto"):
        model = turnout.load_model(name, "precision.dtype=fp32", f"block.kernels={kernels}")
        error = relative_error(model.logits(long), expected)
        print(f"{name}, {kernels}: relative error {error:.1e}")
        assert error < 1e-4
        assert model.generate(PROMPT, max_tokens=32, temperature=0) == text
        assert model.tokenizer.name == name
