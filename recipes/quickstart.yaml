# A small byte-level model on text from Python's standard library. It needs no download and no GPU.
extends: shakespeare
model: {n_layers: 3, n_heads: 3, d_model: 96, d_mlp: 256}
data:
  train: {source: stdlib}
  val_fraction: 0.02
train: {steps: 300, global_batch: 24}
eval: {every: 50}
