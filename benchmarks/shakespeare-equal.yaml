# nanoGPT's CPU budget: context 64, under 860,000 parameters, 1,536,000 tokens, the last 10% held out.
# accelerate launch train.py --config benchmarks/shakespeare-equal.yaml --data tinyshakespeare.txt
val_fraction: 0.1
test_fraction: 0
context: 64
layers: 4
width: 128
heads: 4
batch_size: 24
steps: 1000
optimizer: muon
muon_lr: 0.015
lr: 0.01
momentum: 0.9
weight_decay: 0.05
schedule: wsd
decay_share: 0.7
eval_every: 0
