# A validation loss of 1.4697 on the last 10%, which nanoGPT reports from a GPU, as soon as possible on two CPU cores.
# accelerate launch train.py --config benchmarks/shakespeare-best.yaml --data tinyshakespeare.txt
val_fraction: 0.1
test_fraction: 0
context: 256
layers: 4
width: 96
mlp_width: 192
heads: 2
ngram_rows: 4096
batch_size: 8
steps: 1300
optimizer: muon
muon_lr: 0.02
lr: 0.01
momentum: 0.9
weight_decay: 0.1
schedule: wsd
decay_share: 0.85
eval_every: 0
checkpoint_every: 0
