# Does fp16, with its loss scaling, train as well as bf16? The model is smaller, since most CPUs are slow in fp16.
#
#   turnout compare experiment-fp16 --vary precision.dtype=bf16,fp16 --seeds 3 --out runs/fp16
extends: experiment-blocks
model: {n_layers: 2, d_model: 64}
train: {steps: 60}
