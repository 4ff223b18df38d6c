# A validation loss of 1.88 on the last 10%, as soon as possible: a small model, high rates, and one score at the end.
# accelerate launch train.py --config benchmarks/shakespeare-fast.yaml --data tinyshakespeare.txt
val_fraction: 0.1
test_fraction: 0
context: 64
layers: 2
width: 64
heads: 2
batch_size: 24
steps: 190
optimizer: muon
muon_lr: 0.04
lr: 0.04
weight_decay: 0
schedule: wsd
decay_share: 0.7
eval_every: 0
checkpoint_every: 0
