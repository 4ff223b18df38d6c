"""The check for sums leaves no trace in the model's classes."""

from helpers import assert_close, run, weights

WARMING = """
from toy_task import *

class Warming(Model):
    calls = 0
    def forward(self, x):
        {0}.calls += self.training
        return super().forward(x) * min({0}.calls / 10, 1)

def build_model(cfg, meta):
    return Warming()
"""


def test_a_warm_up_counted_in_the_class_trains_as_one_counted_in_the_model(tmp_path):
    for owner in ("Warming", "self"):
        (tmp_path / f"in_{owner}.py").write_text(WARMING.format(owner))
        run("--task", tmp_path / f"in_{owner}.py", "--eval-every 0 --out", tmp_path / owner)
    assert_close(weights(tmp_path / "Warming"), weights(tmp_path / "self"), 0)
