"""Run the two files that exported.py wrote.

    python examples/exported_use.py

Both give the logits in the order of `labels` in meta.json.
"""

import onnxruntime
import torch
from transformers import AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained("runs/reviews/best")
batch = tokenizer(["a good film", "the book was a poor one", "fine"], padding=True, return_tensors="pt")
ids, mask = batch["input_ids"], batch["attention_mask"]

by_torch = torch.export.load("runs/reviews/best/model.pt2").module()(ids, mask)
session = onnxruntime.InferenceSession("runs/reviews/best/model.onnx")
[by_onnx] = session.run(None, {"ids": ids.numpy(), "mask": mask.numpy()})
print(by_torch, by_onnx, sep="\n")
