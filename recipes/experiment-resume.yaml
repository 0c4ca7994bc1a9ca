# Does a run that starts on two nodes and resumes on three give the loss of one that stays on two?
#
#   turnout compare experiment-resume --vary partitioner=orig,reserved --vary nodes=2,2:3 --out runs/resume
#
# Under `reserved` it does. `orig` refuses three nodes, which do not nest with two canonical ones, so the command
# reports that variant and exits with 1.
extends: experiment-blocks
model: {n_layers: 2, d_model: 64}
precision: {dtype: fp32}
partitioner: {num_canonical_nodes: 2}
train: {steps: 60}
