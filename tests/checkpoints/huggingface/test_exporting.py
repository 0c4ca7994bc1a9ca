import json
import resource
import signal
import subprocess
import sys
from itertools import product

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

import turnout
from tests.checkpoints.huggingface.peers import IDS, load_peer, peer_logits, save_tokenizer, train_run
from tests.support import commands
from tests.support.models import relative_error
from turnout import RunError, UserError
from turnout.checkpoints.format import Checkpoint
from turnout.checkpoints.huggingface import exporting

ARCHITECTURES = {
    ("learned", "layernorm", "gelu"): "gpt2",
    ("learned", "layernorm", "gelu_tanh"): "gpt2",
    ("rope", "rmsnorm", "swiglu"): "llama",
    ("rope", "rmsnorm", "gelu"): "arcee",
    ("rope", "layernorm", "gelu_tanh"): "starcoder2",
    ("rope", "layernorm", "swiglu"): "stablelm",
}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return train_run(tmp_path_factory.mktemp("exported"))


def assert_same_logits(run, folder, tolerance=1e-5):
    ours = turnout.load_model(run, "block=standard").logits(IDS)
    assert relative_error(peer_logits(load_peer(folder)), ours) < tolerance
    return ours


@pytest.mark.parametrize(
    ("kinds", "bias"),
    [case for case in product(ARCHITECTURES, [False, True]) if case != (("rope", "layernorm", "swiglu"), True)],
    ids=str,
)
def test_transformers_gives_our_logits_and_so_does_importing_it_again(tmp_path, kinds, bias):
    model = dict(zip(("positions", "norm", "mlp"), kinds, strict=True))
    model |= {"bias": bias, "tie_embeddings": bias, "n_heads": 4, "n_kv_heads": 2, "d_mlp": 24}
    run = train_run(tmp_path, model=model | {"norm_eps": 1e-2, "rope_theta": 50})
    assert turnout.export(run, tmp_path / "out")["model_type"] == ARCHITECTURES[kinds]
    ours = assert_same_logits(run, tmp_path / "out")
    assert relative_error(turnout.load_model(tmp_path / "out", "device=cpu").logits(IDS), ours) < 1e-5


@pytest.mark.parametrize("model", [{"norm": "rmsnorm"}, {"mlp": "swiglu"}, {"mlp": "swiglu", "positions": "rope"}])
def test_refuses_a_shape_that_no_architecture_has(tmp_path, model):
    with pytest.raises(UserError, match="no Transformers architecture with norm="):
        turnout.export(train_run(tmp_path, model=model), tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("starts", [True, False])
def test_a_vocabulary_that_is_padded_inside_keeps_its_true_rows_and_prompts_start_as_its_documents(tmp_path, starts):
    tokenizer = save_tokenizer(tmp_path / "bpe", starts=True)
    run = train_run(tmp_path, data={"tokenizer": "bpe", "start_token": starts})
    config = turnout.export(run, tmp_path / "out")
    assert len(load_file(tmp_path / "out/model.safetensors")["transformer.wte.weight"]) == config["vocab_size"] == 270
    assert_same_logits(run, tmp_path / "out")
    exported = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert exported.encode("the train, naïve") == tokenizer.encode("the train, naïve", add_special_tokens=starts)
    assert list(exported("the")) == exported.model_input_names == ["input_ids", "attention_mask"]
    assert (exported.eos_token_id, exported.bos_token_id) == (config["eos_token_id"], config["bos_token_id"]) == (0, 1)


def test_a_prompt_gets_no_end_token_from_a_tokenizer_that_adds_one(tmp_path):
    tokenizer = save_tokenizer(tmp_path / "bpe")
    tokenizer.add_bos_token = tokenizer.add_eos_token = True
    tokenizer.save_pretrained(tmp_path / "bpe")
    turnout.export(train_run(tmp_path, data={"tokenizer": "bpe"}), tmp_path / "out")
    assert [*transformers.AutoTokenizer.from_pretrained(tmp_path / "out").encode("the"), 0] == tokenizer.encode("the")


@pytest.mark.parametrize("kinds", [kinds for kinds in ARCHITECTURES if kinds != ("learned", "layernorm", "gelu")])
def test_bytes_is_a_real_tokenizer_and_transformers_writes_our_text(tmp_path, kinds):
    model = dict(zip(("positions", "norm", "mlp"), kinds, strict=True)) | {"bias": False, "vocab_size": 900}
    run = train_run(tmp_path, "optimizer.lr=1e-6", model=model)
    turnout.export(run, tmp_path / "out")
    tokenizer, text = (
        transformers.AutoTokenizer.from_pretrained(tmp_path / "out"),
        " naïve , 汉字\r\n\t<|endoftext|>Ā\0a",
    )
    assert tokenizer.eos_token_id == 0 and turnout.load_model(tmp_path / "out").tokenizer.name == "bytes"
    assert (len(tokenizer), tokenizer.encode(text)) == (256, list(text.encode()))
    assert tokenizer.decode(list(text.encode())) == text
    ids = load_peer(tmp_path / "out").generate(**tokenizer("the", return_tensors="pt"), max_new_tokens=10)
    assert tokenizer.decode(ids[0, 3:]) == turnout.generate(run, prompt="the", max_tokens=10, temperature=0)


def test_a_run_on_bare_token_files_takes_the_tokenizer_that_is_named(tmp_path, run):
    np.save(tmp_path / "ids.npy", np.arange(1000, dtype=np.uint16) % 256)
    bare = train_run(tmp_path, data={"train": "ids.npy"})
    with pytest.warns(UserWarning, match="--tokenizer"):
        turnout.export(bare, tmp_path / "without")
    turnout.export(bare, tmp_path / "with", tokenizer="bytes")
    assert [(tmp_path / name / "tokenizer.json").exists() for name in ("without", "with")] == [False, True]
    save_tokenizer(tmp_path / "bpe")
    with pytest.raises(UserError, match="differ"):
        turnout.export(run, tmp_path / "other", tokenizer=str(tmp_path / "bpe"))


def test_large_models_go_in_shards_and_are_read_in_pieces(tmp_path, run, monkeypatch):
    monkeypatch.setattr(exporting, "SHARD_BYTES", 20_000)
    monkeypatch.setattr(exporting, "_PIECE_ELEMENTS", 1000)
    sizes, load = [], Checkpoint.load
    with monkeypatch.context() as patch:
        patch.setattr(
            Checkpoint, "load", lambda self, shards: (sizes.append(shards[0].values.numel()), load(self, shards))
        )
        turnout.export(run, tmp_path)
    assert max(sizes) <= 1000
    assert len(set(json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"].values())) > 3
    assert_same_logits(run, tmp_path)


def test_narrow_dtypes_round_and_never_overflow(tmp_path, run):
    turnout.export(run, tmp_path / "bf16", dtype="bf16")
    assert transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "bf16", dtype="auto").dtype == torch.bfloat16
    assert_same_logits(run, tmp_path / "bf16", tolerance=0.02)
    with pytest.raises(UserError, match="too large for fp16"):
        turnout.export(train_run(tmp_path, "model.init_std=1e5", "block=standard"), tmp_path / "fp16", dtype="fp16")
    assert not (tmp_path / "fp16").exists()
    with pytest.raises(UserError, match="Did you mean"):
        turnout.export(run, tmp_path / "other", dtype="bfloat16")


def test_overwrites_nothing(tmp_path, run):
    (tmp_path / "notes.txt").write_text("mine")
    for target in (tmp_path, tmp_path / "notes.txt", run):
        with pytest.raises(UserError, match="overwrites nothing"):
            turnout.export(run, target)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_a_second_export_into_the_same_folder_is_refused_and_harms_nothing(tmp_path, run, monkeypatch):
    write = exporting._write_weights

    def write_and_meet_another(*arguments):
        write(*arguments)
        assert "Another export is writing" in commands.turnout("export", run, tmp_path / "out", status=2).stderr

    monkeypatch.setattr(exporting, "_write_weights", write_and_meet_another)
    turnout.export(run, tmp_path / "out")
    assert_same_logits(run, tmp_path / "out")


def test_a_full_disk_leaves_nothing(tmp_path, run):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))
    try:
        with pytest.raises(RunError, match="Could not write"):
            turnout.export(run, tmp_path / "out")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(tmp_path.iterdir())


def test_a_killed_export_does_not_look_complete_and_can_be_repeated(tmp_path, run):
    out = tmp_path / "my modèle"
    # The system kills a process that passes its file size limit, unless it ignores the signal as Python does.
    script = (
        "import resource, signal, sys, turnout.checkpoints.huggingface.exporting\n"
        "signal.signal(signal.SIGXFSZ, signal.SIG_DFL)\n"
        "resource.setrlimit(resource.RLIMIT_CORE, (0, 0))\n"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))\n"
        "turnout.export(*sys.argv[1:])"
    )
    assert subprocess.run([sys.executable, "-B", "-c", script, run, out]).returncode == -signal.SIGXFSZ
    assert {path.name[0] for path in out.iterdir()} == {"."}
    assert "GPT2LMHeadModel in float32" in commands.turnout("export", run, out, fresh=True).stdout
    assert not list(out.glob(".*"))
    assert_same_logits(run, out)
