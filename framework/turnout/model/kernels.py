"""The contract of the `kernels` kind: how each fused operation is computed, for every block alike."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional as F

from turnout.base import internals
from turnout.base.hardware import Device
from turnout.contracts.attention import Attention, AttentionBackend, unpack
from turnout.contracts.batch import IGNORE, Context
from turnout.contracts.block import Recorder
from turnout.contracts.loss import Head, soft_cap
from turnout.contracts.options import Options
from turnout.contracts.precision import Precision
from turnout.model.attention import TorchAttention
from turnout.model.functions import dropout_mask, matmul_dtype, rotate, widen
from turnout.model.quantized import Quantized, quantize, scaled_product
from turnout.model.routing import ExpertWeights, Groups, Routing, Scoring, grouped_linear

ActivationKind = Literal["gelu", "gelu_tanh", "swiglu", "geglu", "relu2"]


class Unavailable(Exception):
    """Kernels cannot be built or loaded, or do not serve a device or a dtype. The message says why."""


class Projection(NamedTuple):
    weight: Tensor
    """(outputs, inputs)"""
    bias: Tensor | None


class NormWeights(NamedTuple):
    gain: Tensor
    shift: Tensor | None
    eps: float
    rms: bool
    """RMSNorm, or else LayerNorm."""


class DropoutSite(NamedTuple):
    """All that decides a dropout mask, which `dropout_mask` computes."""

    keys: Tensor
    """(batch,)"""
    positions: Tensor
    """(batch, rows)"""
    site: Tensor
    rate: float


class Rotation(NamedTuple):
    """Rotary positions. Of a head's first `2 * pairs` features, `i` pairs with `i + pairs`. The rest stay."""

    positions: Tensor
    """(batch, length)"""
    frequencies: Tensor
    """(pairs,) in fp32. An angle is a position times one of these, in fp32."""
    magnitude: float = 1.0
    """What the rotated features are multiplied by."""


class AdamState(NamedTuple):
    """Contiguous fp32 weights, with their two moments and 0-dim step counts."""

    values: list[Tensor]
    first: list[Tensor]
    second: list[Tensor]
    steps: list[Tensor]


class AdamRates(NamedTuple):
    lr: float
    beta1: float
    beta2: float
    weight_decay: float
    eps: float


class Kernels(Options):
    """A method for each fused operation. These are the references, in plain PyTorch; a subclass overrides any of them.

    A coarse operation is made of the finer ones, so an override reaches every layer that it can.
    """

    def resolve(self, device: Device, precision: Precision) -> Self:
        """These kernels, built for the device if it is `present`. Raises `Unavailable` if they cannot serve it."""
        return self

    @property
    def variant(self) -> str:
        """What the run's header says beside their name, such as an instruction set."""
        return ""

    @property
    def left_out(self) -> tuple[str, ...]:
        """The operations that they override, and yet leave to the reference on their device. The header says so."""
        return ()

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """`F.linear`, in autocast's dtype where that is on."""
        return F.linear(x, weight, bias)

    def norm(self, x: Tensor, norm: NormWeights) -> Tensor:
        """(..., width) to the same shape and dtype, with fp32 statistics for any mix of dtypes."""
        wide, gain = widen(x), widen(norm.gain)
        if norm.rms:
            return F.rms_norm(wide, gain.shape, gain, norm.eps).to(x.dtype)
        shift = None if norm.shift is None else widen(norm.shift)
        return F.layer_norm(wide, gain.shape, gain, shift, norm.eps).to(x.dtype)

    def dropout(self, x: Tensor, dropout: DropoutSite) -> Tensor:
        """(batch, rows, width) to the same shape and dtype."""
        kept = dropout_mask(dropout.keys, dropout.positions, dropout.site, x.shape[-1], dropout.rate)
        return x * kept * (1 / (1 - dropout.rate))

    def add(self, x: Tensor, branch: Tensor, dropout: DropoutSite | None) -> Tensor:
        """The residual sum `x + dropout(branch)`, in the dtype of `x`."""
        return (x + (branch if dropout is None else self.dropout(widen(branch), dropout))).to(x.dtype)

    def add_norm(
        self, x: Tensor, branch: Tensor | None, dropout: DropoutSite | None, norm: NormWeights, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor]:
        """The residual sum, which without a branch is `x`, and its norm in `dtype`."""
        stream = x if branch is None else self.add(x, branch, dropout)
        return stream, self.norm(stream, norm).to(dtype)

    def activate(self, up: Tensor, gate: Tensor | None, kind: ActivationKind) -> Tensor:
        """An MLP's activation. Only `swiglu` and `geglu`, whose GELU is the tanh form, have a gate."""
        if kind == "relu2":
            return F.relu(up).square().to(up.dtype)
        x = up if gate is None else gate
        curve = F.silu(x) if kind == "swiglu" else F.gelu(x, approximate="none" if kind == "gelu" else "tanh")
        return curve if gate is None else curve * up

    def mlp(self, x: Tensor, up: Projection, gate: Projection | None, down: Projection, kind: ActivationKind) -> Tensor:
        """A whole MLP."""
        hidden = self.activate(self.linear(x, *up), None if gate is None else self.linear(x, *gate), kind)
        return self.linear(hidden, *down)

    def route(self, logits: Tensor, active: int, scoring: Scoring, renormalize: bool, bias: Tensor | None) -> Routing:
        """Each token's best experts, from (..., experts) fp32 logits. `bias` counts in the choice, and nowhere else."""
        scores = logits.softmax(-1) if scoring == "softmax" else logits.sigmoid()
        merits = scores.detach() if bias is None else scores.detach() + bias.detach()
        chosen = merits.argsort(descending=True, stable=True)[..., :active].contiguous()
        weights = scores.gather(-1, chosen)
        shares = scores if scoring == "softmax" else _normalized(scores)
        return Routing(chosen, _normalized(weights) if renormalize else weights, shares, logits.logsumexp(-1))

    def group(self, chosen: Tensor, experts: int) -> Groups:
        """Sort the (tokens, active) numbers of the tokens' experts."""
        in_order, pairs = chosen.flatten().long().sort(stable=True)
        places = torch.empty_like(pairs).scatter_(0, pairs, torch.arange(len(pairs), device=pairs.device))
        sizes = pairs.new_zeros(experts).scatter_add_(0, in_order, torch.ones_like(pairs))
        return Groups(sizes.cumsum(0), pairs, places.view(chosen.shape))

    def gather_rows(self, x: Tensor, groups: Groups) -> Tensor:
        """(tokens, width) to the groups' (tokens * active, width) rows, in autocast's dtype where that is on."""
        # Unlike indexing, an embedding adds up its gradient in a fixed order on every device.
        return F.embedding(groups.pairs // groups.places.shape[1], x.to(matmul_dtype(x)))

    def grouped_linear(self, rows: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
        """`linear` of each group of (count, inputs) rows with its own matrix of (experts, outputs, inputs)."""
        return grouped_linear(rows, weight, ends)

    def combine_rows(self, rows: Tensor, weights: Tensor | None, groups: Groups) -> Tensor:
        """Each token's sum of its rows, times any (tokens, active) weights: in fp32, and then in the rows' dtype."""
        own = widen(F.embedding(groups.places, rows))
        return (own if weights is None else own * weights[..., None]).sum(1).to(rows.dtype)

    def experts(
        self, x: Tensor, weights: Tensor | None, groups: Groups, matrices: ExpertWeights, kind: ActivationKind
    ) -> Tensor:
        """A whole mixture of MLPs, from (tokens, d_model) to the same shape."""
        (up, gate, down), rows, ends = matrices, self.gather_rows(x, groups), groups.ends
        gated = None if gate is None else self.grouped_linear(rows, gate, ends)
        hidden = self.activate(self.grouped_linear(rows, up, ends), gated, kind)
        return self.combine_rows(self.grouped_linear(hidden, down, ends), weights, groups)

    def rope(self, x: Tensor, rotation: Rotation) -> Tensor:
        """Rotary positions on (batch, length, heads, head_dim)."""
        size, angles = 2 * len(rotation.frequencies), rotation.positions[..., None] * rotation.frequencies
        if size == x.shape[-1] and rotation.magnitude == 1:
            return rotate(x, angles)
        return torch.cat([rotate(widen(x[..., :size]) * rotation.magnitude, angles).to(x.dtype), x[..., size:]], dim=-1)

    def normed_heads(
        self, qkv: Tensor, query: NormWeights, key: NormWeights, rotation: Rotation | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """`unpack`, then a norm of each query head and each key head, and then any rotary positions."""
        queries, keys, values = unpack(qkv)
        queries, keys = self.norm(queries, query), self.norm(keys, key)
        if rotation is not None:
            queries, keys = self.rope(queries, rotation), self.rope(keys, rotation)
        return queries, keys, values

    def self_attention(self, qkv: Tensor, rotation: Rotation | None, attention: Attention, context: Context) -> Tensor:
        """From a projection that `unpack` reads, through any rotary positions, to attention's output."""
        if rotation is None:
            return attention.packed(qkv, context)
        query, key, value = unpack(qkv)
        return attention(self.rope(query, rotation), self.rope(key, rotation), value, context)

    def attention_backend(self) -> AttentionBackend:
        """What computes attention."""
        return TorchAttention()

    def matmul(self, left: Tensor, right: Tensor, out: Tensor, *, add: bool = False) -> None:
        """Write `left @ right` to `out`, or `add` it, outside autograd. `out` is fp32 or has their dtype."""
        if out.dtype == left.dtype:
            out.addmm_(left, right, beta=int(add))
        elif out.is_cuda:
            torch.addmm(out, left, right, beta=int(add), out_dtype=out.dtype, out=out)
        elif add:
            out += left @ right
        else:
            out.copy_(left @ right)

    def quantize(self, x: Tensor, into: Quantized, own_scales: bool) -> None:
        """Write a (rows, width) matrix in 8 bits, outside autograd. With `own_scales`, int8's are first found."""
        quantize(x, into, own_scales)

    def scaled_matmul(
        self,
        left: Tensor,
        left_scale: Tensor,
        right: Tensor,
        right_scale: Tensor | None,
        bias: Tensor | None,
        out: Tensor,
        add: bool = False,
    ) -> None:
        """Write `left @ right.T + bias` to `out`, or `add` it. Both are contiguous 8-bit values, with scales."""
        product = scaled_product(left, left_scale, right, right_scale)
        product = product if bias is None else product + bias
        out.copy_(product + out if add else product)

    def activate_quantized(self, up: Tensor, gate: Tensor | None, kind: ActivationKind, into: Quantized) -> None:
        """`quantize` what `activate` gives for (rows, width) inputs."""
        self.quantize(self.activate(up, gate, kind), into, into.dtype == torch.int8)

    def activate_backward_quantized(
        self, grad: Tensor, up: Tensor, gate: Tensor | None, kind: ActivationKind, into: Sequence[Quantized], wide: bool
    ) -> list[Tensor]:
        """`quantize` the gradients of `up` and of any `gate`. With `wide`, they are returned as they were too."""
        inputs = [x.detach().requires_grad_() for x in (up, gate) if x is not None]
        with torch.enable_grad():
            hidden = self.activate(inputs[0], None if gate is None else inputs[1], kind)
        grads = torch.autograd.grad(hidden, inputs, grad)
        for each, target in zip(grads, into, strict=True):
            self.quantize(each, target, target.dtype == torch.int8)
        return list(grads) if wide else []

    def logsumexp(self, logits: Tensor, head: Head) -> Tensor:
        """Each token's, in fp32, of (tokens, rows) logits that are not yet capped and may include padding."""
        return soft_cap(widen(logits[:, : head.size]), head.cap).logsumexp(1)

    def cross_entropy(
        self, logits: Tensor, head: Head, labels: Tensor, lse: Tensor | None, grad: Tensor | None
    ) -> Tensor:
        """Each token's fp32 loss from such logits, outside autograd. It is 0 unless the label is a row of the head.

        `lse` stands in for their logsumexp. Given `grad`, the 0-dim gradient of the losses' sum, the logits become
        their own gradient, which is 0 in the padding and where the label is `IGNORE`.
        """
        real, column = soft_cap(widen(logits[:, : head.size]), head.cap), labels[:, None] - head.first_id
        lse = real.logsumexp(1) if lse is None else lse
        here, column = (column >= 0) & (column < head.size), column.clamp(0, head.size - 1)
        losses = torch.where(here, lse[:, None] - real.gather(1, column), 0).squeeze(1)
        if grad is not None:
            factor = (grad * (labels != IGNORE))[:, None]
            if head.cap is not None:
                factor = factor * (1 - (real / head.cap).square())
            excess = real.sub_(lse[:, None]).exp_().scatter_add_(1, column, -here.to(real.dtype))
            logits[:, : head.size] = excess.mul_(factor)
            logits[:, head.size :] = 0
        return losses

    def adamw(self, state: AdamState, grads: list[Tensor], rates: AdamRates, divisor: Tensor, skip: Tensor) -> None:
        """Update all of the state in place with `grads / divisor`, unless `skip` is true."""
        # PyTorch's fused kernel is called directly, since constructing a `torch.optim` class imports the compiler.
        skipped = skip.float()
        tensors: tuple[list[Tensor], ...] = (state.values, grads, state.first, state.second, [], state.steps)
        internals.foreach_add_(state.steps, [1 - skipped] * len(grads))
        internals.fused_adamw_(
            *tensors, **rates._asdict(), amsgrad=False, maximize=False, grad_scale=divisor, found_inf=skipped
        )

    def recorder(self) -> Recorder | None:
        """How generation on a CPU replays a token's kernels, if it can."""
        return None

    @classmethod
    def overrides(cls, operation: str) -> bool:
        return getattr(cls, operation) is not getattr(Kernels, operation)


def _normalized(scores: Tensor) -> Tensor:
    """Sigmoids may all be zero."""
    return scores / (scores.sum(-1, keepdim=True) + 1e-20)


REFERENCE = Kernels()
