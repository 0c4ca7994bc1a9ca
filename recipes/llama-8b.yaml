# A Llama-style model of 8 billion parameters, on a trillion tokens. Give it data.train and data.tokenizer.
extends: llama-1b
model: {n_layers: 32, d_model: 4096, d_mlp: 14336, seq_len: 8192, tie_embeddings: false}
optimizer: {lr: 3e-4}
train: {steps: 240000, global_batch: 512}
