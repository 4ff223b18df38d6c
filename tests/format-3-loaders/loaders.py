import torch
from torch.utils.data import DataLoader, SubsetRandomSampler, get_worker_info

DEFAULTS = {"steps": 9, "lr": 0.05, "eval_every": 3, "trackers": ["none"]}


class Doubling(DataLoader):
    def __iter__(self):
        return ([2 * x, y] for x, y in super().__iter__())


class Backwards(SubsetRandomSampler):
    def __iter__(self):
        return reversed(self.indices)


def spoil(number):
    get_worker_info().dataset.reverse()


def load_data(cfg):
    x = torch.randn(30, 2, generator=torch.Generator().manual_seed(1))
    rows = list(zip(x, x[:, :1], strict=True))
    train = Doubling(rows[:20], 6, sampler=Backwards(range(17)), num_workers=1, worker_init_fn=spoil)
    return {"train": train, "val": DataLoader(rows[20:], 4), "test": DataLoader(rows[20:], None)}, {}


def build_model(cfg, meta):
    return torch.nn.Linear(2, 1)


def run_batch(model, batch, cfg):
    x, y = batch
    return {"loss": ((model(x) - y).square().sum(), len(y)), "rows_a_batch": (len(y) ** 2, len(y))}
