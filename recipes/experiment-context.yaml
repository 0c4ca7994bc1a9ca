# Does context parallelism alone, with no data parallelism, give the loss of one process? In fp32, so a gap shows.
#
#   turnout compare experiment-context --vary nproc+mesh.cp=1,2 --out runs/context
extends: experiment-blocks
model: {seq_len: 512}
precision: {dtype: fp32}
mesh: {dp_shard: 1}
train: {steps: 100, global_batch: 2}
