# GPT-2 small, on 10 billion tokens. Give it data.train.
model: {n_layers: 12, n_heads: 12, d_model: 768, seq_len: 1024, vocab_size: 50257, mlp: gelu_tanh}
data: {tokenizer: openai-community/gpt2}
optimizer: {lr: 6e-4}
schedule: {warmup_steps: 700}
train: {steps: 19000, global_batch: 512}
eval: {every: 1000}
checkpoint: {every: 1000}
