# The shape of Qwen3 0.6B, from random weights. Give it data.train and data.tokenizer.
extends: llama-1b
model:
  n_layers: 28
  n_heads: 16
  n_kv_heads: 8
  head_dim: 128
  d_model: 1024
  d_mlp: 3072
  max_positions: 40960
  vocab_size: 151936
  norm_eps: 1e-6
  qk_norm: head
  rope_theta: 1000000
