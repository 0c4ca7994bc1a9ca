"""Turnout's built-in components. They register through the `turnout` entry point like any other package's."""

from collections.abc import Iterable

from turnout import Component, hookimpl
from turnout_plugins.architectures import turnout_architecture as turnout_architecture
from turnout_plugins.callbacks import turnout_callback as turnout_callback
from turnout_plugins.sources import turnout_source as turnout_source


def _component(name: str, summary: str, target: str, *aliases: str) -> Component:
    return Component(name, summary, f"{__name__}.{target}", aliases)


@hookimpl
def turnout_precision() -> Iterable[Component]:
    yield _component("full", "16-bit matmuls, and fp32 for all else", "precision:Full")
    yield _component("default", "16-bit parameters; fp32 reduction and residual stream", "precision:Default")
    yield _component("pure", "16 bits for all but the stored weights", "precision:Pure")
    yield _component("custom", "Each dtype set on its own", "precision:Custom")


@hookimpl
def turnout_mixin() -> Iterable[Component]:
    yield _component("fp16", "Dynamic loss scaling", "mixins:FP16")
    yield _component("bf16", "No loss scaling", "mixins:BF16")
    yield _component("fp32", "No loss scaling", "mixins:FP32")


@hookimpl
def turnout_block() -> Iterable[Component]:
    yield _component("standard", "A pre-norm GPT block in plain PyTorch", "blocks.standard:Standard")
    yield _component("optimized", "The same block on fused kernels", "blocks.optimized:Optimized")
    yield _component("gpt_neox", "Attention and the MLP side by side", "blocks.gpt_neox:GPTNeoX")
    yield _component("olmo2", "A norm after each branch, and none before", "blocks.olmo2:Olmo2")
    yield _component("gemma3", "A norm on both sides of each branch", "blocks.gemma3:Gemma3")
    yield _component("moe", "A mixture of experts in place of the MLP", "blocks.moe:Moe")


@hookimpl
def turnout_adapter() -> Iterable[Component]:
    yield _component("lora", "A low-rank update of each projection", "adapters.lora:LoRA")


@hookimpl
def turnout_kernels() -> Iterable[Component]:
    yield _component("native", "Turnout's C++ and CUDA kernels", "kernels.native:Native")
    yield _component("native_preview", "The same, with untried CUDA kernels", "kernels.native:NativePreview")
    yield _component("reference", "Plain PyTorch", "kernels.reference:Reference", "torch")
    yield _component("xformers", "Attention by xformers", "kernels.xformers:Xformers")


@hookimpl
def turnout_mesh() -> Iterable[Component]:
    yield _component("fsdp", "FSDP2, with context, tensor and pipeline parallelism", "mesh.builder:FSDP")


@hookimpl
def turnout_partitioner() -> Iterable[Component]:
    yield _component("orig", "Deals samples to nodes in turn", "partitioners.builders:Orig")
    yield _component("reserved", "The same, and resumes on any node count", "partitioners.builders:Reserved", "relaxed")


@hookimpl
def turnout_loss() -> Iterable[Component]:
    yield _component("torch_crossentropy", "Cross-entropy of the whole logits", "losses.plain:TorchCrossEntropy")
    yield _component(
        "fused_crossentropy",
        "Cross-entropy that never holds all the logits",
        "losses.fused:FusedCrossEntropy",
    )


@hookimpl
def turnout_optimizer() -> Iterable[Component]:
    yield _component("adamw", "Adam with decoupled weight decay", "optimizers.adamw:AdamW")
    yield _component("muon", "Orthogonalized momentum for hidden matrices, AdamW for the rest", "optimizers.muon:Muon")


@hookimpl
def turnout_schedule() -> Iterable[Component]:
    yield _component("cosine", "Warm-up, then half a cosine", "schedules:Cosine")
    yield _component("wsd", "Warm-up, a stable phase, then linear decay", "schedules:WarmupStableDecay")
    yield _component("constant", "Warm-up, then the peak learning rate", "schedules:Constant")
    yield _component("anneal", "A fall from where a branch leaves its parent", "schedules:Anneal")


@hookimpl
def turnout_logger() -> Iterable[Component]:
    yield _component("tensorboard", "TensorBoard event files in the run folder", "loggers.tensorboard:TensorBoard")
    yield _component("wandb", "Weights & Biases", "loggers.wandb:WandB")
