# GPT-2's architecture at 1.3 billion parameters, on 100 billion tokens. Give it data.train.
extends: gpt2-124m
model: {n_layers: 24, n_heads: 16, d_model: 2048, seq_len: 2048}
optimizer: {lr: 2e-4}
train: {steps: 95000}
