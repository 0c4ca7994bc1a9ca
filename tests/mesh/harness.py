"""The same two training steps on a mesh and in one process, and their comparison."""

import traceback
from dataclasses import dataclass, field, replace
from functools import cache, partial
from unittest.mock import patch

import torch
import torch.distributed as dist

from tests.support.models import LLAMA, random_batch, relative_error, small_shape
from turnout.api import IGNORE, BlockBuilder, LossBuilder, Mixin, Objective, Precision, World
from turnout.base.hardware import find_device
from turnout.model.initial import distributions, initialize, model_on_meta
from turnout.model.tuning import UNTUNED, Tuning
from turnout.registry.kernels import resolve
from turnout.training.assembly import recomputed
from turnout_plugins.blocks.optimized import Optimized
from turnout_plugins.blocks.standard import Standard
from turnout_plugins.losses.fused import FusedCrossEntropy
from turnout_plugins.losses.plain import TorchCrossEntropy
from turnout_plugins.mesh.builder import FSDP
from turnout_plugins.mesh.distributed import DistributedMesh
from turnout_plugins.mesh.groups import Meshes

GQA = LLAMA | {"n_kv_heads": 2}
FAST = {"block": Optimized(), "loss": FusedCrossEntropy()}


@dataclass(frozen=True)
class Case:
    mesh: dict = field(default_factory=dict)
    shape: dict = field(default_factory=dict)
    block: BlockBuilder = field(default_factory=Standard)
    loss: LossBuilder = field(default_factory=TorchCrossEntropy)
    precision: Precision = field(default_factory=Precision)
    mixin: Mixin = field(default_factory=lambda: Mixin(torch.float32))
    samples: int = 12
    micro_batch: int = 4
    documents: bool = False
    real_labels: tuple = ()
    """How many labels each of the first rows keeps."""
    terms: tuple = ()
    """The names that the block and the loss return."""
    tuning: Tuning = UNTUNED
    skips_unlabeled: bool = False
    recompute: bool = False
    compile: bool = False
    compiler: str = "inductor"
    device: str = "cpu"

    @property
    def model_shape(self):
        return small_shape(**{"dropout": 0.1} | self.shape)

    def batch(self, seed):
        batch = random_batch(self.model_shape, self.samples, seed)
        for row, count in enumerate(self.real_labels):
            batch.labels[row, count:] = IGNORE
        if self.documents:
            batch = replace(batch, starts=(batch.positions * (batch.tokens % 5 == 0)).cummax(1).values)
        return batch.map(lambda tensor: tensor.to(self.device))


def build(case, distributed=True):
    """The mesh, the `GPT` and its initialized sharded model. `distributed` takes FSDP even on a single rank."""
    world = World(1, dist.get_world_size(), dist.get_rank()) if distributed else World()
    device, shape, precision = find_device(case.device, world), case.model_shape, case.precision
    block, options = resolve("block", case.block, device, precision), FSDP(**case.mesh if distributed else {})
    layout = options.layout(world, shape, block.split(shape))
    mesh = (
        DistributedMesh(options.cp_rotate, layout, device) if distributed else options.build(layout, device, precision)
    )
    attention = mesh.wrap_attention(block.attention_backend())
    gpt = model_on_meta(
        shape, precision, block, attention, resolve("loss", case.loss, device, precision), device.torch, 0, case.tuning
    )
    gpt.skips_unlabeled = case.skips_unlabeled and distributed
    initial = distributions(gpt)
    mesh.split(gpt, block.split(shape))
    for layer in gpt.blocks.values():
        if case.recompute:
            layer.forward = partial(recomputed, layer.forward)
        if case.compile and distributed:
            layer.compile(backend=case.compiler, fullgraph=True)
    model = mesh.shard(gpt)
    for weight in model.weights:
        initialize(weight, initial[weight.name], seed=0)
    return mesh, gpt, model


def own_samples(batch, data, micro_batch):
    return batch.map(lambda tensor: tensor.chunk(data.size)[data.rank]).split(micro_batch)


def step(case, mesh, model, batch):
    """This rank's loss share and gradients."""
    objective = Objective(case.mixin, (batch.labels != IGNORE).sum().float())
    return model.forward_backward(own_samples(batch, mesh.layout.data, case.micro_batch), objective)


def observe(case, distributed=True):
    """What one rank sees of: a step, an evaluation, new weights, a smaller evaluation, and another step."""
    mesh, gpt, model = build(case, distributed)
    data = mesh.layout.data
    shards = {w.name: {"shape": w.shape, "offset": w.offset, "owned": w.owned} for w in model.weights}

    def record(key, tensors):
        for weight, tensor in zip(model.weights, tensors, strict=True):
            if key != "initial" and not weight.trainable:
                assert not tensor.numel(), "a frozen weight has no gradient"
                tensor = torch.zeros_like(weight.values)
            shards[weight.name][key] = tensor.to("cpu", copy=True)

    def evaluate(batch):
        return model.forward(own_samples(replace(batch, keys=None), data, case.micro_batch))

    record("initial", [weight.values for weight in model.weights])
    for turn, weight in enumerate(model.weights):
        whole, returned = weight.gather(weight.values, turn % weight.holders), torch.empty_like(weight.values)
        weight.scatter(whole, returned, turn % weight.holders)
        assert returned.equal(weight.values)
        shards[weight.name]["gathered"] = [] if whole is None else [whole.to("cpu", copy=True)]
    first, grads = step(case, mesh, model, case.batch(1))
    record("first gradient", grads)
    losses = [first, evaluate(case.batch(2))]
    for weight in model.weights:
        # Away from their initial values, biases and gains cannot hide a term that is counted twice.
        noise = torch.randn(weight.shape, generator=torch.Generator().manual_seed(len(weight.name)))
        weight.values.add_(weight.part(noise).to(case.device), alpha=0.05)
    losses.append(evaluate(case.batch(3).map(lambda tensor: tensor[:1].repeat_interleave(data.size, 0))) / data.size)
    gpt.step.fill_(2)
    second, grads = step(case, mesh, model, case.batch(4))
    record("second gradient", grads)
    terms = gpt.terms.take()
    return torch.stack([*losses, second, *(terms.get(name, 0 * first) for name in case.terms)]).cpu(), shards


def observe_all(cases):
    """One set of processes serves many cases, since starting them costs more than a case does.

    Cases with the same axes share their process groups, since each gloo group polls until its process ends.
    """
    results = {}
    with patch("turnout_plugins.mesh.distributed.Meshes", cache(Meshes)):
        for name, case in cases.items():
            try:
                results[name] = observe(case)
            except Exception as error:
                raise AssertionError(f"{name}:\n{traceback.format_exc()}") from error
    return results


def assert_same_as_one_process(case, ranks, tolerance=1e-5):
    """`ranks` holds what `observe` gave on each rank."""
    losses, expected = observe(case, distributed=False)
    torch.testing.assert_close(sum(shares for shares, _ in ranks), losses, rtol=tolerance, atol=0)
    assert {name for _, shards in ranks for name in shards} == set(expected)
    for name, whole in expected.items():
        held = [shards[name] for _, shards in ranks if name in shards]
        assert {shard["shape"] for shard in held} == {whole["shape"]}, name
        # Only a table that both ends of a pipeline hold is gathered twice.
        gathered = [tensor.equal(whole["initial"]) for shard in held for tensor in shard["gathered"]]
        assert gathered == [True] or (gathered == [True, True] and name == "tokens.weight"), name
        assert assemble(held, "initial").equal(whole["initial"]), name
        for key in ("first gradient", "second gradient"):
            assert relative_error(assemble(held, key), whole[key]) < tolerance, f"{key} of {name}"


def assemble(shards, key):
    """The whole tensor. Each element must have one owner, and every copy the owner's bits."""
    whole, owners = torch.zeros(shards[0]["shape"]), torch.zeros(shards[0]["shape"])
    places = [
        tuple(slice(a, a + n) for a, n in zip(shard["offset"], shard[key].shape, strict=True)) for shard in shards
    ]
    for shard, place in zip(shards, places, strict=True):
        if shard["owned"]:
            whole[place] = shard[key]
            owners[place] += 1
    assert (owners == 1).all()
    assert all(shard[key].equal(whole[place]) for shard, place in zip(shards, places, strict=True))
    return whole
