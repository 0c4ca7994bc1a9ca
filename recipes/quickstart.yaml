# A small byte-level model on text from Python's standard library. It needs no download and no GPU.
model: {n_layers: 4, n_heads: 4, d_model: 128, seq_len: 64, norm: rmsnorm, mlp: swiglu, d_mlp: 384, positions: rope, bias: false}
data:
  train: {source: stdlib}
  val_fraction: 0.02
optimizer: {name: muon, lr: 6e-3}
schedule: {name: wsd, warmup_steps: 10, decay_fraction: 0.6}
train: {steps: 200, global_batch: 16}
eval: {every: 50}
