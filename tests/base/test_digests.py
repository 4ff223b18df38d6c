"""Processes store a value once if their digests of it agree, so only equal values may share one."""

import torch

from trueloop.base.digests import digest_of


def test_equal_bytes_of_another_shape_or_dtype_are_another_value():
    zeros = torch.zeros(2, 3)
    others = [zeros.view(3, 2), zeros.view(6), zeros.int(), torch.zeros(0, 2), torch.zeros(0, 3)]
    assert len({digest_of(tensor) for tensor in [zeros, *others]}) == 6


def test_the_layout_in_memory_does_not_count():
    tensor = torch.arange(6.0).view(2, 3)
    assert digest_of(tensor.t().contiguous().t()) == digest_of(tensor)
