# A Llama-style model of 1.2 billion parameters, on 100 billion tokens. Give it data.train and data.tokenizer.
model:
  n_layers: 16
  n_heads: 32
  n_kv_heads: 8
  d_model: 2048
  d_mlp: 8192
  seq_len: 4096
  vocab_size: 128256
  norm: rmsnorm
  mlp: swiglu
  positions: rope
  rope_theta: 500000
  bias: false
optimizer: {lr: 4e-4}
schedule: {warmup_steps: 2000}
train: {steps: 95000, global_batch: 256}
eval: {every: 1000}
checkpoint: {every: 1000}
