"""State that a module holds outside of its vars, or in a library's object."""

import random

import numpy as np
import pytest
import torch
from torch import nn

from trueloop.forward.snapshot import kept
from trueloop.forward.unlisted import UNLISTED, Unlisted, put_unlisted
from trueloop.storage import weights

GENERATORS = {
    "torch": lambda: torch.Generator().manual_seed(0),
    "numpy": lambda: np.random.default_rng(0),
    "numpy's twister": lambda: np.random.Generator(np.random.MT19937(0)),
    "numpy's philox": lambda: np.random.Generator(np.random.Philox(0)),
    "numpy's older one": lambda: np.random.RandomState(0),
    "python": lambda: random.Random(0),
}


def holding(generator):
    model = nn.Linear(1, 1)
    model.generator = generator
    return model


def draw(model):
    generator = model.generator
    return torch.rand((), generator=generator).item() if isinstance(generator, torch.Generator) else generator.random()


@pytest.mark.parametrize("kind", GENERATORS)
def test_a_models_generator_is_put_back_and_saved(tmp_path, kind):
    model, resumed = holding(GENERATORS[kind]()), holding(GENERATORS[kind]())
    unlisted = Unlisted(model)
    with kept(model):
        first = draw(model)
    assert not unlisted.changed()
    assert draw(model) == first

    weights.write(tmp_path, "model", model.state_dict() | {UNLISTED: unlisted.changed()})
    put_unlisted(resumed, weights.read(tmp_path / "model.safetensors")[UNLISTED])
    assert draw(resumed) == draw(model) != first


def test_a_generator_without_a_state_is_passed_over():
    model = holding(random.SystemRandom())
    unlisted = Unlisted(model)
    with kept(model):
        draw(model)
    assert not unlisted.changed()


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_scripted_module_gets_its_mode_back():
    model = nn.Sequential(torch.jit.script(nn.Dropout()), nn.Dropout().eval())
    with kept(model):
        model.eval()
    assert [module.training for module in model.modules()] == [True, True, False]
