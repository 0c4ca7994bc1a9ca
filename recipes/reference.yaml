# Plain PyTorch in fp32, with no kernel to build: what every other setting is checked against.
precision: {name: turnout/full, dtype: fp32}
block: turnout/standard
loss: turnout/torch_crossentropy
optimizer: {name: turnout/adamw, kernels: reference}
