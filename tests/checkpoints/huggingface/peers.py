"""Small random Transformers models, and runs whose every weight matters."""

import copy
import json

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

import turnout
from tests.support.commands import write_recipe

transformers.logging.disable_progress_bar()

IDS = torch.randint(256, (16,), generator=torch.Generator().manual_seed(0)).tolist()
_ROTARY = {
    "hidden_size": 32,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "rope_theta": 500.0,
}
_SIZES = {
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 48},
    "llama": _ROTARY,
    "mistral": _ROTARY | {"sliding_window": None},
    "stablelm": _ROTARY | {"partial_rotary_factor": 1.0},
}


def save_peer(folder, family, *, dtype=torch.float32, shard_size="1GB", seed=0, **settings):
    """Save a random model, with no gain at one and no bias at zero, and return it in fp32."""
    settings = {"vocab_size": 256, "bos_token_id": None, "eos_token_id": None} | _SIZES.get(family, {}) | settings
    settings = copy.deepcopy(settings)  # Transformers writes to the mappings that it is given.
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **settings))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.copy_((parameter + 0.2 * torch.randn_like(parameter)).to(dtype))
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    return load_peer(folder)


def load_peer(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values()), report
    return model


@torch.no_grad()
def peer_logits(model, ids=IDS):
    return model(torch.tensor([ids])).logits[0]


def peer_greedy(model, ids, count):
    return model.generate(torch.tensor([ids]), max_new_tokens=count, do_sample=False)[0, len(ids) :].tolist()


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def save_tokenizer(folder, *, starts=False):
    """A byte-level BPE of 270 ids. `</s>` is 0, and `<s>` is 1 and goes before each text if it `starts`."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=270, special_tokens=["</s>", "<s>"], initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(["the train takes a turnout onto another track and stops"], trainer)
    if starts:
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>")
    wrapped.save_pretrained(folder)
    return wrapped


def train_run(folder, *overrides, **sections):
    """Two large steps from large weights, which move every bias and gain. Returns the run folder."""
    folder.mkdir(exist_ok=True)
    quick = ["train.steps=2", "optimizer.lr=0.05", "model.init_std=0.2"]
    return turnout.train(write_recipe(folder, **sections), *quick, *overrides, quiet=True).run_dir
