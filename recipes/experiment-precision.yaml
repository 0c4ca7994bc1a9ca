# What do the precision policies cost in loss, and gain in speed? On two ranks, so that gradients are reduced.
#
#   turnout compare experiment-precision --vary precision=full,default,pure --nproc 2 --out runs/precision
extends: experiment-blocks
precision: {dtype: bf16}
train: {steps: 100}
