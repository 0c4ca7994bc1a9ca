# The shape of Llama 3.2 1B, from random weights. Give it data.train and data.tokenizer.
extends: llama-1b
model:
  max_positions: 131072
  rope_scaling: {type: llama3, factor: 32, original_length: 8192}
