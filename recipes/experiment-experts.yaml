# A mixture of experts against the dense model of equal FLOPs, on more text than the run reads:
#   turnout compare experiment-experts --vary block=optimized,moe --out runs/experts
extends: shakespeare
model: {n_layers: 3, n_heads: 3, d_model: 96, d_mlp: 256}
data:
  train: {source: stdlib, megabytes: 8}
  val_fraction: 0.02
train: {steps: 1500, global_batch: 24}
eval: {every: 250}
