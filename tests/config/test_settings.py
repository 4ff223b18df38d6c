import json
import re

import pytest
from helpers import TOY, configured, run, toy

from trueloop.messages import flag


def settings(*flags):
    return configured(*flags)


def from_yaml(folder, content, *flags):
    (folder / "c.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return settings("--config", folder / "c.yaml", *flags)


def test_layers_of_settings(tmp_path):
    cfg = from_yaml(tmp_path, f"task: {TOY}\nlr: 0.2\nrows: 5\nepochs: 2", "--rows=6 --batch_size 3 --keep-steps 1 2,3")
    assert (cfg.keep, cfg.optimizer, cfg.lr, cfg.rows, cfg.batch_size) == (2, "sgd", 0.2, 6, 3)
    assert (cfg.steps, cfg.epochs, cfg.keep_steps) == (None, 2, [1, 2, 3])
    cfg = from_yaml(tmp_path, "epochs: 2", "--steps 5")
    assert (cfg.steps, cfg.epochs) == (5, None)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_yaml_is_typed_by_the_setting(tmp_path, encoding):
    text = "# café\r\nlr: 1e-4\r\nmixed_precision: no\r\ncompile: Yes\r\n"
    text += "keep-steps: [4, 8]\r\ndata: 007\r\nthreads: null\r\n"
    cfg = from_yaml(tmp_path, text.encode(encoding))
    assert (cfg.lr, cfg.mixed_precision, cfg.compile, cfg.keep_steps) == (1e-4, "no", True, [4, 8])
    assert (cfg.data, cfg.threads) == ("007", None)


def test_booleans():
    assert [settings(flags).compile for flags in ("--compile", "--compile false", "--compile=0")] == [
        True,
        False,
        False,
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("batchsize: 4", "--batchsize; is it --batch-size"),
        ("lr: 1\nlr: 2", "sets lr 2 times"),
        ("batch_size: 1\nbatch-size: 2", "sets batch_size 2 times"),
        ("lr:", "gives lr no value"),
        ("lr: null", "--lr takes float, not null"),
        ("lr: " + "[" * 5000 + "]" * 5000, "nested past the limit"),
        ("? [&a [x, x], [*a, *a]]\n: 1", "setting: value"),
        ("data: " + "a" * 100_000, "the limit is 100,000 bytes"),
        ("- lr", "setting: value"),
        ("lr: [1, 2]", "--lr takes float"),
        ("data: {path: x}", "c.yaml must hold"),
        ("lr: [", "c.yaml"),
        ("config: base.yaml", "cannot name another --config"),
    ],
    ids=lambda text: text[:30],
)
def test_bad_yaml(tmp_path, content, message):
    with pytest.raises(ValueError, match=message):
        from_yaml(tmp_path, content)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--learning-rate 1", "unknown setting --learning-rate"),
        ("--bach-size 1", "is it --batch-size"),
        ("--optimizer adam", "takes adamw, muon, sgd, not adam"),
        ("--steps 1.5", "--steps takes int"),
        ("--steps", "not nothing"),
        ("--micro-batch-size some", "takes int, auto"),
        ("--trackers board", "--trackers takes aim, comet_ml, mlflow, tensorboard, wandb"),
        ("--steps 3 4", "--steps takes int, not 3 4"),
        ("--batch-size 0", "--batch-size"),
        ("--lr -1", "--lr"),
        ("--lr nan", "--lr"),
        ("--ema-decay 1", "--ema-decay"),
        ("--val-fraction 0.6 --test-fraction 0.4", "no rows to train on"),
        ("--steps 3 --epochs 2", "--epochs"),
        ("--muon-lr 0.1", "--muon-lr needs --optimizer muon"),
        ("--milestones 3", "--milestones needs --schedule step"),
        ("--schedule step", "needs --milestones"),
        ("--schedule onecycle --warmup-steps 2", "--warmup-steps"),
        ("--final-lr 1", "--final-lr"),
        ("--scale-betas", "--base-batch-size"),
        ("--patience 2 --splits train,test", "validation"),
        ("--patience 2 --eval-every 0", "validation"),
        ("--monitor val/accuracy --splits train", "--monitor"),
        ("--monitor test/loss", "must be a validation score"),
        ("--monitor val/lose", "val/loss"),
        ("--held-out 0", "split has no rows"),
        ("--cuda-graphs", "needs a CUDA GPU"),
        ("--predict x", "not a run folder"),
        ("--task nothing", "copy tasks/nothing.py"),
        ("--init-from nothing.pt", "nothing.pt"),
        ("--stream generator --epochs 1", "give --steps"),
        ("--stream one-shot", "stream ended after 3 updates"),
        ("--keep 0", "--keep"),
    ],
)
def test_refusals(tmp_path, flags, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        run(*toy(tmp_path, flags))
    assert not (tmp_path / "final").exists()


def test_evaluate_false_trains(tmp_path):
    assert run(*toy(tmp_path, "--evaluate false"))["status"] == "finished"
    with pytest.raises(ValueError, match="--profile needs a run that trains"):
        run("--out", tmp_path, "--evaluate --profile")


def test_a_tasks_options_are_typed(tmp_path):
    fields = ["sizes: tuple[int, ...] = ()", "rates: list[float] | None = None", "bits: Literal[4, 8] = 8"]
    source = "from typing import Literal\nfrom toy_task import *\n@dataclass\nclass Options(Options):\n    "
    (tmp_path / "task.py").write_text(source + "\n    ".join(fields))
    cfg = settings("--task", tmp_path / "task.py", "--sizes 3 4 --rates 1,1e-2 --bits 4")
    assert (cfg.sizes, cfg.rates, cfg.bits) == ((3, 4), [1.0, 0.01], 4)


@pytest.mark.parametrize("result", ["loss", "{'loss': loss}", "{'mse': (loss, 1)}", "{'loss': (loss.repeat(2), 2)}"])
def test_run_batch_must_return_pairs_and_the_mended_task_may_use_the_folder(tmp_path, result):
    body = f"def run_batch(model, batch, cfg):\n    loss = model(batch[1]).sum()\n    return {result}"
    (tmp_path / "task.py").write_text(f"from toy_task import *\n{body}")
    with pytest.raises(ValueError, match=r"\(sum, count\) pairs"):
        run("--task", tmp_path / "task.py", "--out", tmp_path)
    assert run(*toy(tmp_path))["status"] == "finished"


REFUSED = {
    "ACCELERATE_GRADIENT_ACCUMULATION_STEPS": "4",
    "FSDP_OFFLOAD_PARAMS": "true",
    "ACCELERATE_USE_DEEPSPEED": "true",
}
REFUSED |= {"FSDP_SHARDING_STRATEGY": "NO_SHARD", "PARALLELISM_CONFIG_TP_SIZE": "2"}


def test_the_launchers_settings_are_honoured_or_refused(monkeypatch):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "bf16")
    assert settings().mixed_precision == "bf16"
    with pytest.raises(ValueError, match="contradicts the launcher's bf16"):
        settings("--mixed-precision fp16")
    for name, value in REFUSED.items():
        with monkeypatch.context() as patch, pytest.raises(ValueError, match=name.split("_")[-1].lower()):
            patch.setenv(name, value)
            settings()


def test_the_scripts_own_flags_are_not_taken_for_the_launchers(monkeypatch):
    script = ["train.py", "--data", "gradient_checkpointing=true.txt"]
    monkeypatch.setattr("sys.argv", script)
    monkeypatch.setattr("psutil.Process.cmdline", lambda _: ["accelerate", "launch", *script])
    assert settings(*script[1:]).data == script[2]
    launcher = ["accelerate", "launch", "--gradient_accumulation_steps", "2"]
    monkeypatch.setattr("psutil.Process.cmdline", lambda _: [*launcher, *script])
    with pytest.raises(ValueError, match="drop the launcher's gradient_accumulation_steps"):
        settings(*script[1:])


def test_the_default_folder_follows_the_settings_that_shape_the_result():
    out = settings().out
    assert re.fullmatch(r"runs/train-[0-9a-f]{8}", out)
    assert settings("--micro-batch-size 2 --stop-at 3 --log-every 5 --parallel fsdp --eval-every 9").out == out
    assert len({out, settings("--lr 0.5").out, settings("--width 64").out, settings("--steps 9").out}) == 4


def test_help_has_a_line_for_every_setting(capsys):
    with pytest.raises(SystemExit):
        settings("--help all")
    text = capsys.readouterr().out
    for name in configured().invocation.settings:
        assert re.search(rf"^{flag(name)} .*\n +\w+", text, re.MULTILINE), name


def test_config_json(tmp_path):
    run(*toy(tmp_path, "--lr 0.01"))
    config = json.loads((tmp_path / "config.json").read_text())
    assert (config["format_version"], config["settings"]["lr"], config["settings"]["rows"]) == (4, 0.01, 21)
    assert {"torch", "accelerate"} <= config["versions"].keys()


def test_a_users_own_temperature_shapes_the_result(tmp_path):
    source = "from dataclasses import dataclass\nfrom train import *\n"
    (tmp_path / "task.py").write_text(f"{source}@dataclass\nclass Options(Options):\n    temperature: float = 2")
    assert configured("--temperature 1").out == configured().out
    assert (
        configured("--task", tmp_path / "task.py", "--temperature 1").out
        != configured("--task", tmp_path / "task.py").out
    )
