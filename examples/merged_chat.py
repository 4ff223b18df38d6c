"""Merge a LoRA run of `finetune` into a whole model, and ask it a question in plain transformers, without peft.

    trueloop merge runs/chat models/chat
    python examples/merged_chat.py

The merge takes `--use final` for the last weights, and `--model` if the base model has moved.
"""

from transformers import pipeline

chat = pipeline("text-generation", "models/chat")
turns = chat([{"role": "user", "content": "Name a synonym for happy."}], max_new_tokens=20, do_sample=False)
answer = turns[0]["generated_text"][-1]["content"]
print(answer)
