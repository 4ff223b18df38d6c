"""Before a probe or a save: the processes must hold one model, and score the one that is saved."""

from typing import Any

from accelerate.utils import send_to_device

from trueloop.base.digests import digest_of
from trueloop.base.tensors import is_dense, is_sharded, local, sums_of_bits
from trueloop.forward.model_state import ModelState
from trueloop.forward.unlisted import UNLISTED
from trueloop.messages import require
from trueloop.processes import gather, here


def require_same_weights(state: ModelState) -> None:
    """Under FSDP, those that hold the same shard are compared."""
    if not here.hosts:
        return
    weights: dict[str, Any] = {name: each for name, each in state.model.named_parameters() if is_dense(each)}
    shard = next((each.device_mesh.get_coordinate()[-1] for each in weights.values() if is_sharded(each)), 0)
    first_of_shard: dict[int, tuple[int, list[int]]] = {}
    for rank, (its_shard, sums) in enumerate(gather((shard, sums_of_bits(map(local, weights.values()))))):
        first, expected = first_of_shard.setdefault(its_shard, (rank, sums))
        for name, one, other in zip(weights, expected, sums, strict=True):
            require(
                one == other,
                f"processes {first} and {rank} hold different values of {name}, so they no longer train one model. "
                "Whatever writes a weight or its gradient must give the same on all processes: all-reduce what it "
                "takes from a batch. Nothing was saved from them",
            )


def as_on_main(weights: dict[str, Any] | None, state: ModelState) -> dict[str, Any] | None:
    """Buffers and other state may differ between the processes, and the main one's are saved."""
    if not here.hosts:
        return weights
    own = (weights or state.to_save()) | {UNLISTED: state.unlisted.changed()}
    digests = gather({name: digest_of(value) for name, value in own.items() if name not in state.weight_names})
    differing = [name for name, digest in digests[0].items() if any(other[name] != digest for other in digests)]
    if not differing:
        return weights
    mains = gather(send_to_device({name: own[name] for name in differing}, "cpu") if here.rank == 0 else None)[0]
    return own | mains
