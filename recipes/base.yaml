# Every recipe extends this one. Names are qualified, so that no installed package can change a default.
precision: turnout/default
mixin: auto
block: turnout/optimized
adapter: null
mesh: turnout/fsdp
partitioner: turnout/reserved
loss: turnout/fused_crossentropy
optimizer: turnout/adamw
schedule: turnout/cosine
logger: []
callbacks: []
plugins: []
