"""SPARTA keeps the replicas close inside a round, and DiLoCo's outer step ends it."""

from dataclasses import dataclass

from strategies import diloco, sparta
from trueloop.replicas.replica import Replica


@dataclass
class Options(sparta.Options, diloco.Options):
    """The flags of both."""


def start(replica: Replica) -> None:
    sparta.start(replica)
    diloco.start(replica)


after_update = sparta.after_update
sync = diloco.sync
