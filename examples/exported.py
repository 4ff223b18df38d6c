"""The `classify` task, which also writes its model for torch.export and ONNX.

    python train.py --task examples/exported.py --data reviews.csv --out runs/reviews

It needs `pip install onnx onnxscript onnxruntime`. A task's `export` adds files to best/ and final/ when a run is over.
It gets the plain model on the CPU, in evaluation mode. These files take any number of texts, of any length up to
--max-tokens, as exported_use.py shows. Keep model.onnx.data, which holds the weights, beside model.onnx.

For a task of your own, keep the last four lines of `export`, with an example and sizes that fit your model.
"""

from pathlib import Path
from typing import Any

import torch
from torch import nn

from tasks import classify
from tasks.classify import *  # noqa: F403


class Logits(nn.Module):
    """Tensors in and a tensor out, so that the exported program does not need transformers."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        return self.model(input_ids=ids, attention_mask=mask).logits


def export(model: nn.Module, folder: Path, cfg: Any, meta: dict) -> None:  # type: ignore[no-redef]
    classify.export(model, folder, cfg, meta)
    example = torch.ones(2, 3, dtype=torch.long), torch.tensor([[1, 1, 1], [1, 1, 0]])
    sizes = {0: torch.export.Dim("rows"), 1: torch.export.Dim("tokens", max=cfg.max_tokens)}
    program = torch.export.export(Logits(model).eval(), example, dynamic_shapes=(sizes, sizes))
    torch.export.save(program, folder / "model.pt2")
    torch.onnx.export(program, f=folder / "model.onnx", dynamo=True, verbose=False)
