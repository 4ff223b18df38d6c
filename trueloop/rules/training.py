"""How a model is trained."""

from trueloop.rules import Rules, since


class TrainingRules(Rules):
    data_sets_defaults: bool = since(2)  # a task's defaults_for is asked, and a DataLoader is taken apart
    long_orders_are_computed: bool = since(2)  # and not listed
    frozen_parts_rest: bool = since(2)  # one that the task left in eval() stays there
    noise_follows_pieces: bool = since(3)  # and BatchNorm's statistics too; before, both followed the process
    narrow_weights_widen: bool = since(3)
    muon_spares_all_tables: bool = since(3)  # and the last linear layer, wherever the model registers it
    refuses_faults: bool = since(3)  # such as a setting without effect; an older run goes on with a warning
    only_chosen_parts_rest: bool = since(4)  # and not each frozen block of a model that came in eval() as a whole
    batchnorm_sees_lone_rows: bool = since(4)  # if they have several values a channel, as a picture has
