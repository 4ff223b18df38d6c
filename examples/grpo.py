"""Reinforcement learning by GRPO (Shao et al., 2024): a small model learns to sort four digits, from rewards alone.

    python train.py --task examples/grpo.py

Each prompt is answered several times. An answer is made likelier if its reward is above its group's mean, and a KL term
holds the model near the weights that it began with, also under --init-from. A row is a prompt with its whole group, so
the loss adds up over rows. One update follows each sampling, so PPO's ratio is 1 and needs no clipping.
"""

import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

DEFAULTS = {"steps": 300, "batch_size": 32, "lr": 4e-3, "monitor": "val/reward", "monitor_mode": "max"}
LENGTH, DIGITS = 4, 10
START = DIGITS  # the token between a prompt and its answer


@dataclass
class Options:
    group: int = 8  # answers to each prompt
    kl: float = 0.01  # the weight of the KL term
    width: int = 64  # of the model


def load_data(cfg: Any) -> tuple[dict, dict]:
    numbers = torch.randperm(DIGITS**LENGTH)  # each prompt once, so those that are held out are new
    prompts = numbers[:, None] // DIGITS ** torch.arange(LENGTH) % DIGITS
    return {"train": prompts[512:], "val": prompts[:256], "test": prompts[256:512]}, {}


def reward_of(prompts: Tensor, answers: Tensor) -> Tensor:
    """The share of places that are right."""
    return (answers == prompts.sort().values).float().mean(-1)


class Policy(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.embed = nn.Embedding(DIGITS + 1, width)
        self.recur = nn.GRU(width, width, batch_first=True)
        self.head = nn.Linear(width, DIGITS)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.recur(self.embed(tokens))[0])


def build_model(cfg: Any, meta: dict) -> nn.Module:
    return Policy(cfg.width)


def on_first_weights(model: nn.Module, cfg: Any, meta: dict) -> None:
    """Called with the weights that the run began with, at a resume and under --evaluate too."""
    cfg.reference = copy.deepcopy(model).eval().requires_grad_(False).to(cfg.device)


@torch.no_grad()
def sample(model: nn.Module, prompts: Tensor) -> Tensor:
    """The prompts with their answers. It draws from torch's global generator, which each micro-batch seeds."""
    tokens = nn.functional.pad(prompts, (0, 1), value=START)
    for _ in range(LENGTH):
        chances = model(tokens)[:, -1].softmax(-1)
        tokens = torch.cat([tokens, torch.multinomial(chances, 1)], dim=1)
    return tokens


def log_chances(model: nn.Module, tokens: Tensor) -> Tensor:
    """Of every token, at each place of the answer."""
    return model(tokens[:, :-1])[:, -LENGTH:].log_softmax(-1)


def run_batch(model: nn.Module, batch: Tensor, cfg: Any) -> dict:
    prompts = batch.repeat_interleave(cfg.group, dim=0)
    tokens = sample(model, prompts)
    answers = tokens[:, -LENGTH:]
    rewards = reward_of(prompts, answers).view(-1, cfg.group)
    advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)

    policy, reference = log_chances(model, tokens), log_chances(cfg.reference, tokens)
    chosen = policy.gather(-1, answers[..., None])[..., 0]
    kl = (policy.exp() * (policy - reference)).sum()
    loss = -(advantages.view(-1, 1) * chosen).sum() + cfg.kl * kl
    return {"loss": (loss, answers.numel()), "kl": (kl, answers.numel()), "reward": (rewards.sum(), rewards.numel())}
