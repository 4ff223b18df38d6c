"""Plain SGD on whole batches, sharing no code with train.py."""

import torch
from toy_task import Model, make_rows


def first_model(**traits):
    torch.manual_seed(0)
    return Model(**traits)


def mean_loss(model, rows):
    errors = [(model(inputs[None])[0] - targets)[mask] for _, inputs, targets, mask in rows]
    return torch.cat(errors).square().mean()


def sgd(batches, rows=21, empty=(), lr=0.05, clip=None, **traits):
    """The weights after the given batches of row numbers, and each update's loss."""
    model, data, losses = first_model(**traits), make_rows(rows, 1), {}
    for step, numbers in enumerate(batches, 1):
        if chosen := [data[number] for number in numbers if number not in empty]:
            loss = mean_loss(model, chosen)
            model.zero_grad()
            loss.backward()
            if clip:
                torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
            with torch.no_grad():
                for parameter in (parameter for parameter in model.parameters() if parameter.grad is not None):
                    parameter -= lr * parameter.grad
            losses[step] = loss.item()
    return model.state_dict(), losses


def held_out_loss(weights, count, seed, **traits):
    model = Model(**traits).eval()
    model.load_state_dict(weights)
    return mean_loss(model, make_rows(count, seed)).item()
