# train.py's flags for compare_strategies.py. Tuned on the validation split with seed 100, which the benchmark
# does not use. Each strategy has about a fiftieth of DDP's bytes to spend.
common:
  layers: 2
  width: 32
  heads: 1
  context: 32
  token_shift: false
  batch_size: 32
  steps: 1000
  schedule: wsd
  decay_share: 0.6
  lr: 0.03
  val_fraction: 0.1
  test_fraction: 0
  eval_every: 100
  probe_rows: 512
  preview_every: 100
  checkpoint_every: 0
  trackers: none
  threads: 1

methods:
  ddp: { muon_lr: 0.03, decay_share: 0.9 }
  local-sgd: { strategy: local-sgd, sync_every: 50 }
  qsr: { strategy: qsr, sync_every: 32, lr: 0.04, muon_lr: 0.04, weight_decay: 0.03 }
  diloco: { strategy: diloco, sync_every: 50, outer_lr: 0.8, outer_momentum: 0.6 }
  diloco-int8: &int8
    strategy: diloco
    sync_every: 13
    outer_precision: int8
    outer_lr: 1.0
    outer_momentum: 0.6
    lr: 0.04
    momentum: 0.8
    weight_decay: 0.03
  sparta:
    strategy: sparta
    sparta_fraction: 0.02
    sparta_selector: sequential
    lr: 0.04
    muon_lr: 0.035
    weight_decay: 0.03
  sparta-diloco:
    <<: *int8
    strategy: sparta-diloco
    sync_every: 26
    sparta_fraction: 0.0095
    sparta_selector: sequential
  demo: { strategy: demo, demo_topk: 24, lr: 0.02, warmup_steps: 30, decay_share: 0.9, weight_decay: 0.03 }
