# GPT-2 medium, on 30 billion tokens. Give it data.train.
extends: gpt2-124m
model: {n_layers: 24, n_heads: 16, d_model: 1024}
optimizer: {lr: 3e-4}
train: {steps: 57000}
