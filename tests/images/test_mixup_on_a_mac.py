"""Apple's GPU may have no kernel for a Dirichlet draw."""

import numpy as np
import torch
from torch._subclasses import FakeTensorMode

from trueloop.images.augmentation import mixup


def test_mixup_draws_on_the_host_there(monkeypatch):
    monkeypatch.delattr(torch, "_sample_dirichlet")
    np.random.seed(0)
    with FakeTensorMode(allow_non_fake_inputs=True):
        shares = mixup(torch.zeros(4, 3, 2, 2, device="mps"), 0.4, on_device=True)[1]
    assert shares.device.type == "mps" and np.random.rand() != np.random.RandomState(0).rand()
