"""By CUDA's rules, memory that one stream allocates and another reads must be recorded for the reader."""

from unittest import mock

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence

from trueloop.loading import device
from trueloop.processes import here

ROWS = [torch.ones(2, 3), torch.ones(1, 3)]


class Graph:
    def __init__(self, edges):
        self.edges, self.nodes, self.name = edges, torch.ones(2), "a graph"

    def to(self, place, non_blocking=False):
        self.edges, self.nodes = self.edges.to(place), self.nodes.to(place)
        return self


class Closed:
    __slots__ = ["edges"]

    def to(self, place, non_blocking=False):
        self.edges = torch.ones(2, device=place)
        return self


@pytest.mark.filterwarnings("ignore:.*(beta|prototype)")
@pytest.mark.parametrize(
    ("make", "recorded"),
    [
        (lambda: torch.ones(3), 1),
        (lambda: pack_sequence(ROWS), 1),  # its sizes stay on the host
        (lambda: Graph(torch.eye(2)), 2),
        (lambda: torch.eye(3).to_sparse(), 0),
        (lambda: torch.nested.nested_tensor(ROWS, layout=torch.jagged), 0),
        (lambda: Graph(torch.eye(2).to_sparse()), 0),
        (Closed, 0),
    ],
)
def test_only_what_can_be_recorded_is_copied_ahead(make, recorded):
    backend, record, item = mock.MagicMock(), mock.Mock(), make()
    with (
        mock.patch.multiple(here, on_cpu=False, device=torch.device("meta")),
        mock.patch.multiple(device, copy_stream=mock.Mock()),
        mock.patch("torch.get_device_module", return_value=backend),
        mock.patch.multiple(torch.Tensor, pin_memory=lambda tensor: tensor, record_stream=record),
    ):
        moved = device.to_device({"item": item})["item"]
    assert getattr(moved, "edges", moved).data.is_meta
    assert backend.stream.called == bool(recorded)
    assert record.call_args_list == [mock.call(backend.current_stream())] * recorded


@pytest.mark.filterwarnings("ignore:.*prototype")
def test_a_nested_tensor_of_the_strided_layout_is_not_pinned():
    nested = torch.nested.nested_tensor(ROWS)
    assert device.pinned([nested])[0] is nested
