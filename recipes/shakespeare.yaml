# A byte-level model for Tiny Shakespeare. Give it data.train.
model:
  n_layers: 3
  n_heads: 4
  d_model: 96
  d_mlp: 256
  seq_len: 64
  norm: rmsnorm
  mlp: swiglu
  positions: rope
  bias: false
data: {val_fraction: 0.1}
optimizer: {name: muon, lr: 1e-2}
schedule: {name: wsd, warmup_steps: 10, decay_fraction: 0.6}
train: {steps: 300, global_batch: 16}
