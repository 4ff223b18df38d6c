"""A strategy of your own: elastic averaging, in which the replicas and a slow centre pull at each other.

    accelerate launch --config_file accelerate_config.yaml --num_processes 4 train.py --strategy examples/elastic.py

Beside `start` and `sync`, a strategy's file may define these:
- `Options` and `DEFAULTS`, as a task does. Its `DEFAULTS` override the task's.
- `round_length(replica, start)` gives the updates in the round that begins after `start` updates. The default is the
  strategy's `sync_every` flag, or else 1.
- `after_update(replica)` is called after every update, even one that this replica skipped.

`start` is called once, before the first update, and may replace `replica.optimizer`. A resume then replaces
`replica.state`. `sync` is called at the end of every round. All processes must choose the same round lengths, and send
in the same order. docs/reference.md lists what a replica has.
"""

from dataclasses import dataclass

from trueloop.replicas.replica import Replica


@dataclass
class Options:  # its own flags
    sync_every: int = 20  # updates in a round
    pull: float = 0.5  # how far a sync moves a replica towards the centre


def start(replica: Replica) -> None:
    replica.state["centre"] = replica.weights()  # whatever is in `state` is checkpointed


def sync(replica: Replica) -> None:
    weights, centre = replica.weights(), replica.state["centre"]
    move = replica.cfg.pull * (weights - centre)
    replica.set_weights(weights - move)
    centre += replica.mean(move)  # one all-reduce, counted in comm/bytes
