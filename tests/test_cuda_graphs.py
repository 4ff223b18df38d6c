"""All of --cuda-graphs but the recording itself, which test_gpu.py covers."""

import pytest
from helpers import assert_close, history, run, toy, weights
from torch.utils._pytree import tree_leaves

from trueloop.extras import cuda_graphs


@pytest.mark.parametrize("flags", ["--odd-parameters --micro-batch-size 3", "--batch-norm --rows 17"])
def test_replays_into_fixed_tensors_give_the_eager_result(tmp_path, monkeypatch, flags):
    recorded = []

    def record(work):
        outputs = work()

        def replay():
            for fixed, new in zip(tree_leaves(outputs), tree_leaves(work()), strict=True):
                if hasattr(fixed, "copy_"):
                    fixed.copy_(new)

        recorded.append(replay)
        return replay, outputs

    monkeypatch.setattr(cuda_graphs, "recorder", lambda run: record)
    run(*toy(tmp_path / "eager", flags))
    run(*toy(tmp_path / "graphs", flags, "--cuda-graphs"))
    assert 4 <= len(recorded) - 1 <= 5  # the optimizer's; full and short batches, in training and in evaluation
    assert_close(weights(tmp_path / "graphs"), weights(tmp_path / "eager"), 0)
    assert history(tmp_path / "graphs") == history(tmp_path / "eager")
