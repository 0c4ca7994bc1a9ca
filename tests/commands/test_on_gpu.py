import pytest
import torch

import turnout
from tests.support.commands import write_recipe
from tests.support.models import LLAMA, relative_error
from turnout.model.generation.decoding import ReplayingDecoder, record_cuda_graph

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

IDS = torch.randint(256, (600,), generator=torch.Generator().manual_seed(0)).tolist()


@pytest.fixture(scope="module", params=[{}, LLAMA | {"n_kv_heads": 1}], ids=["gpt2", "llama"])
def run(request, tmp_path_factory):
    model = request.param | {"seq_len": 600, "init_std": 0.2}
    recipe = write_recipe(tmp_path_factory.mktemp("run"), model=model, data={"val_fraction": 0.1})
    return turnout.train(recipe, "block=standard", "loss=torch_crossentropy", "train.steps=1", quiet=True).run_dir


@pytest.mark.parametrize("block", ["standard", "optimized"])
@pytest.mark.parametrize(("dtype", "tolerance"), [("fp32", 1e-4), ("bf16", 0.03)])
def test_replayed_graphs_give_the_logits_of_the_cpu(run, block, dtype, tolerance):
    expected = turnout.load_model(run, "device=cpu").logits(IDS)
    model = turnout.load_model(run, "device=cuda", f"block={block}", f"precision.dtype={dtype}")
    decoder = ReplayingDecoder(model._network, 600, record_cuda_graph)
    ends = [5, 6, 7, 254, 255, 256, 257, 258, 511, 512, 513, 599, 600]
    with torch.inference_mode():
        found = [decoder.next_logits(IDS[:end], seen).cpu() for seen, end in zip([0, *ends], ends, strict=False)]
    assert relative_error(torch.stack(found), expected[[end - 1 for end in ends]]) < tolerance


def test_a_seed_gives_the_sample_of_the_cpu_also_past_the_window(run):
    options = {"max_tokens": 30, "top_k": 50, "top_p": 0.9, "seed": 0}
    on_cpu, on_gpu = (
        list(turnout.load_model(run, f"device={d}").sample(IDS[:590], **options)) for d in ("cpu", "cuda")
    )
    assert on_cpu == on_gpu


def test_eval_gives_the_loss_of_the_cpu(run):
    on_cpu = turnout.evaluate(run, "device=cpu", "loss=torch_crossentropy")
    assert turnout.evaluate(run, "device=cuda").val_loss == pytest.approx(on_cpu.val_loss, rel=1e-5)
