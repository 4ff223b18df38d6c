"""A search by Optuna, which needs `pip install optuna`.

    python -m examples.optuna_search examples/linear_probe.py

The objective returns a validation score, so the test rows choose nothing. The sampler has a seed, so a second start
asks for the same trials, and those that are finished return their stored scores.
"""

import sys
from functools import partial

import optuna

import train


def objective(task: str, trial: optuna.Trial) -> float:
    lr = trial.suggest_float("lr", 1e-4, 1e-1, log=True)
    weight_decay = trial.suggest_float("weight_decay", 1e-4, 1e-1, log=True)
    summary = train.main(["--task", task, f"--lr={lr}", f"--weight-decay={weight_decay}"])
    if summary["status"] == "stopped":
        raise KeyboardInterrupt
    return summary["val/loss"]


def search(task: str) -> optuna.Study:
    study = optuna.create_study(direction="minimize", sampler=optuna.samplers.TPESampler(seed=0))
    study.optimize(partial(objective, task), n_trials=15)
    return study


if __name__ == "__main__":
    print(search(sys.argv[1]).best_params)
