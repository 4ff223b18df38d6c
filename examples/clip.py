"""A contrastive loss, in which a row's loss depends on the other rows of the batch.

    python train.py --task examples/clip.py

`run_batch` returns a value for each row and no loss. `batch_loss` gets those values for the whole batch, over all
micro-batches and processes, and returns the (sum, count) pairs.

All micro-batches first run without gradients. Then each runs again with the same noise, to take in its share of the
loss's gradient (GradCache; Gao et al., 2021). So the gradient is exact, and the model's activations are those of one
micro-batch. With one micro-batch on one process, the model runs only once.

- `batch_loss` runs on every process, outside autocast, and must use no weights.
- The values of all micro-batches must have one shape, apart from their number of rows.
- BatchNorm still takes its statistics from a micro-batch, and they move once an update.
- Evaluation calls `batch_loss` on --batch-size rows at a time, so its scores depend on that size.
- --cuda-graphs is refused.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

DEFAULTS = {"steps": 60, "batch_size": 64, "lr": 0.02}


def load_data(cfg: Any) -> tuple[dict, dict]:
    texts = torch.randn(1152, 16)
    rows = list(zip(texts @ torch.randn(16, 16) / 4, texts + 0.3 * torch.randn_like(texts), strict=True))
    return {"train": rows[:1024], "val": rows[1024:]}, {}


def build_model(cfg: Any, meta: dict) -> nn.Module:
    model = nn.ModuleDict({"image": nn.Linear(16, 16), "text": nn.Linear(16, 16)})
    model.log_scale = nn.Parameter(torch.tensor([2.0]))
    return model


def run_batch(model: Any, batch: Any, cfg: Any) -> dict:
    images, texts = batch
    # batch_loss has no model, so a learned temperature goes in with the rows.
    scaled = F.normalize(model["image"](images)) * model.log_scale.exp()
    return {"images": scaled, "texts": F.normalize(model["text"](texts))}


def batch_loss(outputs: dict, cfg: Any) -> dict:
    logits = outputs["images"] @ outputs["texts"].T
    own = torch.arange(len(logits), device=logits.device)
    loss = F.cross_entropy(logits, own, reduction="sum") + F.cross_entropy(logits.T, own, reduction="sum")
    return {"loss": (loss / 2, len(own)), "accuracy": ((logits.argmax(1) == own).sum(), len(own))}
