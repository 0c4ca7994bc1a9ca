"""The keys of a recipe that belong to the core. Each component declares its own."""

from typing import Annotated, Literal

from pydantic import Field, PositiveFloat, field_validator, model_validator

from turnout.contracts.options import Auto, Options, PathOrName, Patterns, RecipePath
from turnout.contracts.shape import MlpKind, NormKind, PositionKind, QkNormKind, RopeScaling
from turnout.recipe.data_settings import DataSettings

# The limits lie well above any real model, and refuse a slip of the finger before it costs memory.
Count = Annotated[int, Field(gt=0, le=4096)]
Width = Annotated[int, Field(gt=0, le=2**20)]
Length = Annotated[int, Field(gt=0, le=2**24)]
Steps = Annotated[int, Field(gt=0, le=10**10)]
Tokens = Annotated[int, Field(gt=0, le=10**17)]
Interval = Annotated[int, Field(ge=0, le=10**10)]


class ModelSettings(Options):
    """The architecture. The defaults are GPT-2's, at a small size."""

    n_layers: Count = 4
    """Blocks."""
    n_heads: Count = 4
    """Query heads. They must divide `d_model`, unless `head_dim` is set."""
    n_kv_heads: Count | Auto = "auto"
    """Key and value heads: `n_heads`, or a divisor of it for grouped-query attention."""
    d_model: Width = 128
    """The width of the residual stream."""
    head_dim: Width | Auto = "auto"
    """The size of each head: `d_model / n_heads`."""
    d_mlp: Width | Auto = "auto"
    """The MLP's hidden width: `4 * d_model`."""
    seq_len: Length = 64
    """Tokens in a sample."""
    max_positions: Length | Auto = "auto"
    """Rows of learned positions: `seq_len`, or the imported model's."""
    vocab_size: Length | Auto = "auto"
    """The tokenizer's. A larger one may be given."""
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """On the embedding and on both residual branches."""
    norm: NormKind = "layernorm"
    """The norm before each branch and before the output."""
    norm_eps: PositiveFloat = 1e-5
    """Added to the norm's variance."""
    mlp: MlpKind = "gelu"
    """The MLP's activation. `swiglu` and `geglu` are gated."""
    positions: PositionKind = "learned"
    """A learned embedding, or rotary angles."""
    rope_theta: PositiveFloat = 10_000.0
    """The base of the rotary angles."""
    rope_scaling: RopeScaling | None = None
    """Lowers the rotary frequencies for a longer context: a `type`, a `factor`, and that type's options."""
    rope_fraction: Annotated[float, Field(gt=0, le=1)] = 1.0
    """The share of each head's features that is rotated."""
    rope_layers: Annotated[tuple[bool, ...], Field(min_length=1)] = (True,)
    """Which layers have rotary positions, as a list that repeats."""
    window: Length | Annotated[tuple[Length | None, ...], Field(min_length=1)] | None = None
    """The most tokens that a query sees, itself included: one size, or a list that repeats, with null for all."""
    qk_norm: QkNormKind = "none"
    """A norm on queries and keys before any rotation: of each `head`, or `full`, over all heads. `true` is `head`."""
    qkv_bias: bool | Auto = "auto"
    """Whether the projection to queries, keys and values has a bias. `auto` follows `bias`."""
    bias: bool = True
    """Whether projections and LayerNorms have a bias."""
    tie_embeddings: bool = True
    """Whether the output projection is the token embedding."""
    init_std: PositiveFloat = 0.02
    """The standard deviation of initial weights. Each branch's last projection divides it by `sqrt(2 * n_layers)`."""
    init_from: PathOrName | None = None
    """A run folder, or a Hugging Face model's name or folder. It gives the weights, shape and tokenizer."""

    @field_validator("qk_norm", mode="before")
    @classmethod
    def _as_switch(cls, value: object) -> object:
        return ("head" if value else "none") if isinstance(value, bool) else value


class TrainSettings(Options):
    """The length of the run, and how each step is computed."""

    steps: Steps = 2000
    """Optimizer steps. Raise it to extend a finished run."""
    tokens: Tokens | None = None
    """The length of the run in tokens, such as 2.5e9, in place of `steps`. It is rounded up to a whole step."""
    epochs: Annotated[float, Field(gt=0, le=10**9)] | None = None
    """The length of the run in passes over the data, in place of `steps`. The last step may be partly padding."""
    global_batch: Length = 12
    """Samples per step, whatever the hardware."""
    micro_batch: Length | Auto = "auto"
    """At most this many samples per forward pass. `auto` fits the device's memory."""
    clip: Annotated[float, Field(ge=0)] | None = 1.0
    """The largest global gradient norm. 0 or null turns clipping off."""
    freeze: Patterns = ()
    """Patterns of parameters that do not learn, such as `tokens`, `mlp` or `blocks.[0-3]`."""
    stop_at: Steps | None = None
    """Save and stop after this step, leaving the schedule as it is."""
    compile: bool | Auto = "auto"
    """Compile each block. `auto` does so where the block says that it pays."""
    cuda_graph: bool | Auto = False
    """Replay the forward and backward passes as a CUDA graph. `auto` does so if the host holds the GPU back."""
    activation_checkpointing: bool = False
    """Keep only each block's input, and compute the rest again in the backward pass."""
    deterministic: bool | Auto = "auto"
    """Bit-exact reruns. A CPU always gives them; a GPU does when this is true, at some cost."""
    max_skipped_steps: Steps = 20
    """Fail when this many steps in a row are skipped, not counting those that lower the loss scale."""
    timeout_seconds: Annotated[float, Field(ge=0, le=10**6)] | Auto = "auto"
    """Save and fail when no step ends for this long. 0 is never. `auto` is 1,800 on several ranks, and 0 on one."""
    max_minutes: Annotated[float, Field(gt=0, le=10**7)] | None = None
    """Save and stop once a launch has run this long. Leave room for one save before a queue's limit."""

    def timeout(self, ranks: int) -> float:
        return (1800.0 if ranks > 1 else 0.0) if self.timeout_seconds == "auto" else self.timeout_seconds


class EvalSettings(Options):
    """When to compute the validation loss, if there is validation data."""

    every: Interval = 500
    """Steps between evaluations, or 0 for none. There is always one after the last step."""
    max_tokens: Tokens | None = None
    """Score at most this many tokens, the same ones each time. `turnout eval` scores them all."""


class CheckpointSettings(Options):
    """When to save."""

    every: Interval = 500
    """Steps between checkpoints, or 0 for none. There is always one after the last step."""
    keep: Steps = 2
    """How many of the newest checkpoints to keep. A finished run's, and the last before a divergence, also stay."""
    minutes: Annotated[float, Field(ge=0, le=10**7)] | None = 30.0
    """Also save when this long has passed since the last save. 0 or null is never."""
    keep_every: Interval = 0
    """Save at each multiple of this step count, and never prune those checkpoints. 0 is none."""
    keep_best: Interval = 0
    """Save at each evaluation, and keep this many checkpoints with the lowest `val_loss`. `true` is 1."""

    @model_validator(mode="before")
    @classmethod
    def _as_count(cls, values: object) -> object:
        switched = isinstance(values, dict) and isinstance(values.get("keep_best"), bool)
        return {**values, "keep_best": int(values["keep_best"])} if switched else values  # type: ignore[dict-item, index]


class Settings(Options):
    """Everything in a recipe but its components."""

    seed: Annotated[int, Field(ge=0, lt=2**63)] = 17
    """Decides the initial weights, the order of samples and the dropout masks."""
    run_dir: RecipePath
    """Where the run is kept. By default `runs/<recipe name>` in the working folder."""
    branch_from: RecipePath | None = None
    """A run, or one of its checkpoints, to go on from as a new run: with its optimizer, step and place in the data."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`auto` is a GPU where there is one."""
    model: ModelSettings = Field(default_factory=ModelSettings)
    data: DataSettings = Field(default_factory=DataSettings)
    train: TrainSettings = Field(default_factory=TrainSettings)
    eval: EvalSettings = Field(default_factory=EvalSettings)
    checkpoint: CheckpointSettings = Field(default_factory=CheckpointSettings)


SECTIONS = {name: field.default_factory for name, field in Settings.model_fields.items() if field.default_factory}
"""The keys that hold other keys, and the class of each."""
