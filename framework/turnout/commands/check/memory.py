"""A rank's tensor memory through a step: the traced pieces, laid end to end with what the mesh adds around them."""

import math
from collections import Counter
from dataclasses import dataclass

from turnout.commands.check.preflight import Memory
from turnout.commands.check.share import Share
from turnout.commands.check.trace import Cost, Costs, trace_model, trace_optimizer
from turnout.model.gpt import GPT
from turnout.training.plan import Plan

_PARTS = ("weights", "optimizer", "working_weights", "gradients", "activations", "workspace", "communication")
_FP32 = 4


def estimate_memory(plan: Plan, model: GPT, share: Share) -> Memory:
    """Of the rank that needs most. The model is on the meta device, and of no use afterwards."""
    costs, stages = trace_model(plan, model, share), plan.layout.stages
    # A rank between a pipeline's ends has no more layers than the second, nor more micro-batches in flight.
    places = {0, min(1, stages - 1), stages - 1}
    return max((_Step(plan, share, costs, place).run() for place in sorted(places)), key=lambda memory: memory.peak)


class _Ledger:
    """The bytes held for each purpose, and how they stood at their highest."""

    def __init__(self) -> None:
        self.moment = self.worst_moment = ""
        self.held, self.most, self.worst = (dict.fromkeys(_PARTS, 0) for _ in range(3))

    def change(self, **amounts: int) -> None:
        for part, amount in amounts.items():
            self.held[part] += amount
            self.most[part] = max(self.most[part], self.held[part])
        if sum(self.held.values()) > sum(self.worst.values()):
            self.worst, self.worst_moment = dict(self.held), self.moment

    def borrow(self, **amounts: int) -> None:
        self.change(**amounts)
        self.change(**{part: -amount for part, amount in amounts.items()})


@dataclass(eq=False)
class _Unit:
    """Parameters that are gathered and reduced together: a block's, those outside the blocks, or all."""

    elements: int
    learning: int
    """Those that get a gradient."""
    stored: int
    """The rank's shard of those."""
    travelling: int
    """Those that other ranks have a part of."""
    gathered: bool = False
    reduced: bool = False
    """Whether this step has left the rank a sum of its shard of their gradient."""
    waiting: bool = False
    """Whether whole fp32 gradients wait for a later reduction."""


@dataclass(frozen=True)
class _Layer:
    cost: Cost
    learning: int
    unit: _Unit
    """Empty where the whole stage is one unit."""


class _Step:
    """Follows one rank through a step, as FSDP runs it."""

    def __init__(self, plan: Plan, share: Share, costs: Costs, place: int) -> None:
        self._plan, self._share, self._costs, self._place = plan, share, costs, place
        self._narrow, self._alone = plan.precision.parameter.itemsize, plan.world.size == 1
        at_once = plan.layout.gathers_at_once and not self._alone

        def unit(names: list[str]) -> _Unit:
            stored = sum(share.learning([name]) // share.parts(name) for name in names)
            travelling = share.elements(name for name in names if share.parts(name) > 1)
            return _Unit(share.elements(names), share.learning(names), stored, travelling)

        self._ledger, self._root = _Ledger(), unit(share.held(place) if at_once else share.ends(place))
        blocks = [(costs.blocks[n], share.blocks[n]) for stage in share.layers(place) for n in stage]
        self._layers = [_Layer(cost, share.learning(names), unit([] if at_once else names)) for cost, names in blocks]
        self._stream = share.samples * share.rows * plan.shape.d_model * plan.precision.residual.itemsize
        self._buffers: Counter[str] = Counter()
        self._summed = False
        """Whether each new gradient is added at once to an earlier micro-batch's."""

    def run(self) -> Memory:
        plan, share, ledger = self._plan, self._share, self._ledger
        held = share.held(self._place)
        stored = {name: share.dtypes[name].itemsize * math.prod(share.shard(name)) for name in held}
        state, update = trace_optimizer(plan, share, held)
        ledger.change(weights=sum(stored.values()), optimizer=state)
        if self._alone and self._narrow != _FP32:
            copied = (name for name in held if share.dtypes[name].itemsize == _FP32)
            ledger.change(working_weights=self._narrow * share.elements(copied))
        if plan.layout.stages > 1:
            # The schedule has a buffer for all that it receives in a step.
            edges = 2 * plan.layout.stages_per_rank - (self._place == 0) - (self._place == plan.layout.stages - 1)
            ledger.change(
                communication=edges * share.passes * self._stream * plan.cost.carried_width // plan.shape.d_model
            )
        # The passes between the second and the last hold no more than the second.
        for number in sorted({0, min(1, share.passes - 1), share.passes - 1}):
            self._pass(number)
        ledger.moment = "the optimizer's step"
        self._buffer("reduce", 0)
        ledger.borrow(workspace=update)
        saved = state + sum(size for name, size in stored.items() if name not in share.in_base)
        return Memory(sum(ledger.worst.values()), ledger.worst_moment, ledger.worst, ledger.most, saved)

    def _pass(self, number: int) -> None:
        """One micro-batch, beside those that a pipeline has in flight."""
        ledger, final = self._ledger, number == self._share.passes - 1
        kept = sum(cost.forward.change for cost in (self._costs.embedding, *(layer.cost for layer in self._layers)))
        others = int(kept * (self._in_flight(number) - 1))
        ledger.moment = "the forward pass"
        ledger.change(activations=others)
        self._forward_pass()
        ledger.moment, head = "the loss", 0
        if self._place == self._plan.layout.stages - 1:
            head = self._share.learning(self._share.head)
            self._forward(self._costs.loss)
            self._backward(self._costs.loss, head)
        ledger.moment = "the backward pass"
        self._backward_pass(self._share.learning(self._share.ends(self._place)) - head, final)
        ledger.change(activations=-others)
        ledger.moment = "the summing of gradients"
        self._reduce(self._root, final)
        self._summed = self._alone and self._plan.precision.reduction.itemsize == _FP32
        if self._alone and not self._summed:
            self._collect()

    def _forward_pass(self) -> None:
        """On a later stage, the stream that arrives stands in the embedding's place."""
        self._gather(self._root)
        self._forward(self._costs.embedding)
        for layer in self._layers:
            self._gather(layer.unit)
            self._forward(layer.cost, self._keys_and_values(forward=True))
            self._release(layer.unit, not self._plan.layout.keeps_gathered)
        self._buffer("gather", 0)

    def _backward_pass(self, embedding: int, final: bool) -> None:
        """`embedding` counts the elements before the blocks that have no gradient yet."""
        self._ledger.change(activations=self._stream)
        for index, layer in reversed(list(enumerate(self._layers))):
            self._gather(layer.unit)
            self._buffer("gather", self._arriving(self._layers[index - 1].unit) if index else 0)
            self._backward(layer.cost, layer.learning, self._keys_and_values(forward=False))
            self._reduce(layer.unit, final)
        if self._place == 0:
            self._backward(self._costs.embedding, embedding)
        else:
            self._ledger.change(activations=-self._costs.embedding.forward.change)
        self._ledger.change(activations=-self._stream)

    def _in_flight(self, number: int) -> float:
        """How many micro-batches' activations the rank holds when this one's backward pass starts."""
        layout, later = self._plan.layout, self._plan.layout.stages - 1 - self._place
        turns = layout.stages_per_rank if layout.stages > 1 else 1
        depth = later + 1 if turns == 1 else ((turns - 1) * layout.stages + 2 * later + 1) / turns
        return max(1, min(depth, self._share.passes - number))

    def _forward(self, cost: Cost, communication: int = 0) -> None:
        kept = cost.forward.change
        self._ledger.change(activations=kept)
        self._ledger.borrow(workspace=cost.forward.rise - kept, communication=communication)

    def _backward(self, cost: Cost, elements: int, communication: int = 0) -> None:
        self._ledger.borrow(workspace=cost.backward.rise, communication=communication)
        fresh = 0 if self._summed else self._share.gradient.itemsize * elements
        self._ledger.change(activations=-cost.forward.change, gradients=fresh)

    def _keys_and_values(self, *, forward: bool) -> int:
        """Those of the other context-parallel ranks, and in the backward pass their gradients both ways."""
        shape, share, ranks = self._plan.shape, self._share, self._plan.layout.sequence_shards
        own = 2 * share.samples * share.length * shape.n_kv_heads * shape.head_dim // share.ways
        return 0 if ranks == 1 else ranks * own * self._plan.precision.compute.itemsize * (1 if forward else 3)

    def _buffer(self, name: str, size: int) -> None:
        """Replace a buffer that FSDP keeps until its next use."""
        self._ledger.change(communication=size - self._buffers[name])
        self._buffers[name] = size

    def _arriving(self, unit: _Unit) -> int:
        return 0 if unit.gathered else self._narrow * unit.travelling

    def _gather(self, unit: _Unit) -> None:
        if unit.elements and not (self._alone or unit.gathered):
            self._ledger.borrow(communication=self._arriving(unit))
            self._buffer("gather", self._arriving(unit))
            self._ledger.change(working_weights=self._narrow * unit.elements)
            unit.gathered = True

    def _release(self, unit: _Unit, wanted: bool) -> None:
        if wanted and unit.gathered:
            self._ledger.change(working_weights=-self._narrow * unit.elements)
            unit.gathered = False

    def _reduce(self, unit: _Unit, final: bool) -> None:
        """Take the gradients that a backward pass has just left with a unit."""
        if self._alone:
            return
        layout, ledger, wide = self._plan.layout, self._ledger, self._plan.precision.reduction.itemsize
        self._release(unit, final or not layout.keeps_gathered)
        fresh, whole = self._share.gradient.itemsize * unit.learning, _FP32 * unit.learning
        if layout.keeps_gathered and wide == _FP32 and not final:
            ledger.change(gradients=(0 if unit.waiting else whole) - fresh)
            unit.waiting = True
            return
        if unit.waiting:
            ledger.change(gradients=-fresh)
        self._buffer("reduce", wide * unit.learning)
        ledger.change(gradients=-(whole if unit.waiting else fresh))
        ledger.borrow(communication=wide * unit.stored)
        ledger.change(gradients=0 if unit.reduced else _FP32 * unit.stored)
        unit.reduced, unit.waiting = True, False

    def _collect(self) -> None:
        """One process moves each 16-bit gradient to an fp32 total after the pass."""
        for unit in (self._root, *(layer.unit for layer in self._layers)):
            fresh = self._share.gradient.itemsize * unit.learning
            self._ledger.change(gradients=(0 if unit.reduced else _FP32 * unit.learning) - fresh)
            unit.reduced = True
