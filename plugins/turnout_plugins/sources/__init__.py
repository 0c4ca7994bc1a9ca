"""The formats that a recipe can train on."""

from collections.abc import Iterable

from turnout import Component, hookimpl


def _component(name: str, summary: str, target: str, *aliases: str) -> Component:
    return Component(name, summary, f"{__name__}.{target}", aliases)


@hookimpl
def turnout_source() -> Iterable[Component]:
    yield _component("text", "Text, JSON, CSV, Parquet or Arrow, tokenized once and cached", "text:Text")
    yield _component("prepared", "A folder written by `turnout prepare`", "prepared:Prepared")
    yield _component("npy", "One-dimensional NumPy arrays of token ids", "npy:Npy")
    yield _component(
        "bin", "Token files of nanoGPT, llm.c, Megatron, datatrove and lit-gpt", "bin:Bin", "megatron", "datatrove"
    )
    yield _component("mds", "MosaicML MDS folders with a column of tokens or text", "mds:Mds")
    yield _component("stdlib", "Text from Python's standard library, for trying things out", "stdlib:Stdlib")
