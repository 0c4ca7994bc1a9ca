"""The families of Transformers models that are imported and exported."""

from collections.abc import Iterable

from turnout import Component, hookimpl


def _component(name: str, summary: str, target: str) -> Component:
    return Component(name, summary, f"{__name__}.{target}")


@hookimpl
def turnout_architecture() -> Iterable[Component]:
    """The best known first, since export takes the first that fits."""
    yield _component("gpt2", "GPT-2", "gpt2:GPT2")
    yield _component("llama", "Llama 1 to 3.3, SmolLM 1 and 2, and their like", "llama:Llama")
    yield _component("mistral", "Mistral", "llama:Mistral")
    yield _component("qwen2", "Qwen 1.5 to 2.5", "qwen:Qwen2")
    yield _component("qwen3", "Qwen3, without experts", "qwen:Qwen3")
    yield _component("smollm3", "SmolLM3", "llama:SmolLM3")
    yield _component("phi3", "Phi-3 and Phi-4, without LongRoPE", "phi3:Phi3")
    yield _component("arcee", "Llama with a GELU MLP that has no gate", "llama:Arcee")
    yield _component("starcoder2", "StarCoder2", "layernorm:StarCoder2")
    yield _component("stablelm", "Llama with LayerNorms that have no bias", "layernorm:StableLM")
    yield _component("gpt_neox", "GPT-NeoX and Pythia", "gpt_neox:GPTNeoX")
    yield _component("olmo2", "OLMo 2", "olmo2:Olmo2")
    yield _component("gemma3_text", "Gemma 3, without vision", "gemma3:Gemma3Text")
    yield _component("mixtral", "Mixtral", "sparse:Mixtral")
    yield _component("qwen3_moe", "Qwen3 with experts", "sparse:Qwen3Moe")
    yield _component("olmoe", "OLMoE", "sparse:Olmoe")
