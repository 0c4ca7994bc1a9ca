# Does the optimized block follow the standard block's loss, and how much faster is it?
#
#   turnout compare experiment-blocks --vary block=standard,optimized --out runs/blocks
#
# The other experiments extend this one. It is small enough for a laptop: override model and data for a real one.
model: {n_layers: 4, n_heads: 4, d_model: 128, seq_len: 64}
data:
  train: {source: stdlib}
  val_fraction: 0.01
optimizer: {lr: 1e-3}
schedule: {warmup_steps: 30}
train: {steps: 200, global_batch: 12}
eval: {every: 50}
checkpoint: {every: 50, keep: 1}
