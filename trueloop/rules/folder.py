"""How a run folder is named, and what its run is known by."""

from trueloop.rules import Rules, since


class FolderRules(Rules):
    direction_by_whole_words: bool = since(2)  # before, a part of a word in the score's name was enough
    secrets_shape_nothing: bool = since(3)  # before, they counted in the folder's name and in the data's hash
    doubtful_values_count: bool = since(4)  # before, all that was named like a secret was left out of both
    outputs_are_no_inputs: bool = since(4)  # before, what the run wrote in an input's folder counted with it
    direction_needs_every_word: bool = since(4)  # before, one known word told it, as in neg_mean_squared_error
