"""How a user's loaders and data sets are read."""

from trueloop.rules import Rules, since


class LoadingRules(Rules):
    loaders_are_honoured: bool = since(4)  # a loader gives what it gives in a plain loop, or is refused
    held_generators_are_seeded: bool = since(4)  # those of a data set or a sampler, as the global ones always were
