# A byte-level model for Tiny Shakespeare, sized to reach a validation loss of 1.88 soonest. Give it data.train.
model:
  n_layers: 2
  n_heads: 2
  d_model: 64
  d_mlp: 128
  seq_len: 64
  norm: rmsnorm
  mlp: swiglu
  positions: rope
  bias: false
  tie_embeddings: false
  init_std: 0.08
data: {val_fraction: 0.1}
optimizer: {name: muon, lr: 2e-2, momentum: 0.85}
schedule: {name: wsd, warmup_steps: 10, decay_fraction: 0.6}
train: {steps: 300, global_batch: 32}
