"""Each strategy on three real processes against a reference, with its measurements and its resume."""

import itertools
import shutil

import numpy as np
import pytest
import strategy_reference as reference
import torch
from helpers import ROOT, TOY, assert_close, assert_identical, curve, launch_many, run, summary, untimed, weights

N, P = 3, 950
SYNCS = (3, 6, 7)
ADAM = "--optimizer adamw --lr 0.01"
OUTER = "--sync-every 3 --outer-lr 0.7 --outer-momentum 0.9 --outer-precision fp32"  # the paper's
SPARSE = "--strategy sparseloco --sync-every 3 --sparse-density 0.2"
NAN_ROW = reference.rows_of(0, 1, N)[0]  # so that one replica's optimizer has no state after the first update

CASES = {
    "local-sgd": "--strategy local-sgd --sync-every 3 --eval-every 1",
    "accumulated": "--strategy local-sgd --sync-every 3 --micro-batch-size 1 --clip-norm 0.1",
    "post-local": "--strategy local-sgd --sync-every 3 --local-after 2",
    "moments": f"--strategy local-sgd --sync-every 3 --average-moments {ADAM}",
    "skipping": f"--strategy local-sgd --sync-every 3 --local-after 1 --average-moments {ADAM} --nan-rows {NAN_ROW}",
    "islands": "--strategy local-sgd --sync-every 2 --island-size 2 --eval-every 2",
    "qsr": "--strategy qsr --sync-every 2 --qsr-alpha 0.11 --lr 0.1 --final-lr 0.001 --steps 40 --warmup-steps 5 "
    "--schedule cosine --eval-every 0",
    "diloco": f"--strategy diloco {OUTER} --ema-decay 0.3",
    "int8-diloco": f"--strategy diloco {OUTER} --outer-precision int8",
    "plain-diloco": f"--strategy diloco {OUTER} --outer-lr 1 --outer-momentum 0",
    "sparseloco": f"{SPARSE} --residual-decay 1 --residual-ahead 0.6 --outer-lr 1",
    "papers-sparseloco": f"{SPARSE} --residual-decay 0.95 --residual-ahead 0 --outer-lr 0.8",
    "random": "--strategy sparta --sparta-fraction 0.25 --sparta-selector random",
    "sequential": "--strategy sparta --sparta-fraction 0.25 --sparta-selector sequential",
    "partitioned": "--strategy sparta --sparta-fraction 0.25 --sparta-selector partitioned",
    "full-sparta": "--strategy sparta --sparta-fraction 1",
    "every-step": "--strategy local-sgd --sync-every 1",
    "sparta-diloco": f"--strategy sparta-diloco --sparta-fraction 0.25 --sparta-selector random {OUTER}",
    "demo": f"--strategy demo --demo-tile 8 --demo-topk 3 --schedule linear --weight-decay 0.1 --nan-rows {NAN_ROW} "
    "--task {even}",
    "full-demo": "--strategy demo --demo-topk 4096",
    "one-row-each": "--strategy local-sgd --sync-every 1 --batch-size 3 --task {even}",
    "ddp": "--batch-size 3 --task {even}",
    "own": "--strategy {elastic} --sync-every 3 --pull 0.3",
    "patience": "--strategy local-sgd --sync-every 5 --eval-every 1 --patience 2 --monitor number --monitor-mode min",
}

EVERYTHING = "--noise --batch-norm --odd-parameters --ema-decay 0.9 --clip-norm 1 --bn-batches 2 --eval-every 5"
RESUMED = {
    "local-sgd": f"--strategy local-sgd --sync-every 3 --island-size 2 --average-moments {ADAM} --mixed-precision bf16",
    "qsr": "--strategy qsr --sync-every 3 --schedule cosine --optimizer muon --micro-batch-size 2",
    "sparta-diloco": "--strategy sparta-diloco --sync-every 3 --sparta-selector partitioned --sparta-fraction 0.3",
    "sparseloco": "--strategy sparseloco --sync-every 3 --optimizer muon",
    "demo": "--strategy demo --demo-topk 4 --log-every 3",
    "own": "--strategy {elastic} --sync-every 3",
}

EVEN_TASK = """
from toy_task import *
import toy_task

def run_batch(model, batch, cfg):
    return toy_task.run_batch(model, (*batch[:3], torch.ones_like(batch[3])), cfg)
"""


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """The example's strategy, and a task that masks no target: equal counts, and no tied coefficients for DeMo."""
    folder = tmp_path_factory.mktemp("files")
    example = (ROOT / "examples/elastic.py").read_text()
    assert len(example.partition('"""\n\n')[2].splitlines()) in range(1, 21)  # without its docstring
    (folder / "elastic.py").write_text(example)
    (folder / "even.py").write_text(EVEN_TASK)
    shutil.copy(TOY, folder)
    return {"elastic": folder / "elastic.py", "even": folder / "even.py"}


@pytest.fixture(scope="module")
def out(tmp_path_factory, files):
    folder = tmp_path_factory.mktemp("strategies")

    def case(name, flags, more="--checkpoint-every 0"):
        return ["--task", TOY, "--trackers none --out", folder / name, flags.format(**files), more]

    runs = [case(name, flags) for name, flags in CASES.items()]
    for name, flags in RESUMED.items():
        runs += [case(f"whole-{name}", f"{EVERYTHING} {flags}")]
        stops = ["--stop-at 1", "--stop-at 4", ""] if name == "local-sgd" else ["--stop-at 4", ""]
        runs += [case(f"broken-{name}", f"{EVERYTHING} {flags}", stop) for stop in stops]
    runs += [case("unprobed", f"{EVERYTHING} {RESUMED['sparta-diloco']} --eval-every 0")]
    runs += [case("stopped", CASES["diloco"], "--eval-every 0 --stop-at 5")]
    runs += [case("at-sync", CASES["diloco"], "--stop-at 3"), case("apart", CASES["random"], "--stop-at 2")]
    runs += [case("unlogged", CASES["every-step"], "--stop-at 2 --log-every 7")]
    runs += [case("buffers", f"{CASES['local-sgd']} --batch-norm --bn-batches 0")]
    (folder / "text.txt").write_text(" ".join(str(number**3) for number in range(1000)))
    gpt = "--strategy sparseloco --steps 16 --batch-size 3 --context 4 --optimizer adamw --eval-every 0"
    runs += [[gpt, "--checkpoint-every 0 --trackers none --data", folder / "text.txt", "--out", folder / "gpt"]]
    launch_many(N, runs)
    return folder


def adam(parameters):
    return torch.optim.Adam(parameters, 0.01, betas=(0.0, 0.999))


def elastic():
    centre = reference.flat(reference.first_model().state_dict())

    def communicate(step, replicas, optimizers):
        if step in SYNCS:
            moves = 0.3 * (replicas - centre)
            replicas -= moves
            centre.add_(moves.mean(0))

    return communicate


def assert_final(folder, expected, name="model"):
    torch.testing.assert_close(reference.flat(weights(folder, name=name)), expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "communicate", "options"),
    [
        ("local-sgd", reference.local_sgd(SYNCS), {}),
        ("accumulated", reference.local_sgd(SYNCS), {"clip": 0.1}),
        ("post-local", reference.local_sgd((1, 2, 5, 7)), {}),
        ("moments", reference.local_sgd(SYNCS, moments=True), {"optimizer": adam}),
        ("skipping", reference.local_sgd((1, 4, 7), moments=True), {"optimizer": adam, "nan_row": NAN_ROW}),
        ("islands", reference.islands((2, 4, 6, 7), 2), {}),
        ("diloco", reference.diloco(SYNCS), {}),
        ("sparseloco", reference.sparseloco(SYNCS, 0.2, decay=1, ahead=0.6, outer_lr=1), {}),
        ("papers-sparseloco", reference.sparseloco(SYNCS, 0.2, decay=0.95, ahead=0, outer_lr=0.8), {}),
        ("random", reference.sparta("random"), {}),
        ("sequential", reference.sparta("sequential"), {}),
        ("partitioned", reference.sparta("partitioned"), {}),
        ("sparta-diloco", reference.sparta("random", then=reference.diloco(SYNCS)), {}),
        ("own", elastic(), {}),
    ],
)
def test_matches_its_reference(out, name, communicate, options):
    records = reference.simulate(N, communicate, **options)
    assert_final(out / name, records[7].mean)
    for step, value in list(curve(out / name, "val_local/loss").items())[1:]:
        assert value == pytest.approx(reference.val_loss(records[step].weights[0]), rel=1e-5)


def test_demo_matches_its_reference_while_one_replica_skips(out):
    rates = [0.05 * (1 - step / 7) for step in range(7)]
    assert_final(out / "demo", reference.demo(N, rates, side=8, k=3, decay=0.1, nan_row=NAN_ROW, even=True))


def test_demo_that_keeps_all_is_sign_sgd(out):
    assert_final(out / "full-demo", reference.demo(N, [0.05] * 7, k=None))


@pytest.mark.parametrize(
    ("one", "other"), [("one-row-each", "ddp"), ("plain-diloco", "local-sgd"), ("full-sparta", "every-step")]
)
def test_identities(out, one, other):
    assert_close(weights(out / one), weights(out / other), 1e-6)


def test_int8_on_the_wire_rounds_the_change_and_not_the_weights(out):
    records = reference.simulate(N, reference.diloco(SYNCS))
    largest_change = (records[2].weights - reference.flat(reference.first_model().state_dict())).abs().max()
    gain = 0.7 * (1.9 + 2.71 + 3.439)  # of the three syncs' errors, through the outer momentum
    error = (reference.flat(weights(out / "int8-diloco")) - records[7].mean).abs().max()
    assert 1e-5 < error < gain * 2 * largest_change / 254  # two roundings a sync, of half a step each


def test_qsr_rounds(out):
    assert list(curve(out / "qsr", "comm/round_length").values()) == [2] * 10 + [3, 5, 12]


def test_a_replica_skips_alone(out):
    skips = sum(NAN_ROW in reference.rows_of(step, rank, N) for step in range(7) for rank in range(N))
    assert summary(out / "skipping")["train/skipped"] == skips > 1


def test_scores_and_correlation(out):
    records, folder = reference.simulate(N, reference.local_sgd(SYNCS)), out / "local-sgd"
    for step, record in records.items():
        pairs = [np.corrcoef(a, b)[0, 1] for a, b in itertools.combinations(record.weights.numpy(), 2)]
        assert curve(folder, "replicas/correlation")[step] == pytest.approx(np.mean(pairs), abs=3e-7)
        assert curve(folder, "val/loss")[step] == pytest.approx(reference.val_loss(record.mean), rel=1e-5)
        assert curve(folder, "train/loss")[step] == pytest.approx(record.loss, rel=1e-5)
    first_losses = {3: records[1].loss, 6: records[4].loss, 7: records[7].loss}
    assert curve(folder, "train/round_first_loss") == pytest.approx(first_losses, rel=1e-5)
    assert curve(folder, "comm/round_length") == {3: 3, 6: 3, 7: 1}
    assert list(curve(folder, "comm/syncs").values()) == [0, 0, 1, 1, 1, 2, 3]


@pytest.mark.parametrize("name", ["local-sgd", "buffers"])
def test_local_and_mean_scores_are_equal_only_after_a_sync(out, name):
    mean, own = curve(out / name, "val/loss"), curve(out / name, "val_local/loss")
    assert [step for step in mean if mean[step] == own[step]] == [0, *SYNCS]


def test_moment_norms(out):
    states = reference.simulate(N, reference.local_sgd(SYNCS, moments=True), optimizer=adam)[6].states[0]
    for slot, order in itertools.product(["exp_avg", "exp_avg_sq"], [1, 2]):
        expected = torch.cat([state[slot].flatten() for state in states]).norm(order).item()
        assert curve(out / "moments", f"adam/{slot}_l{order}")[6] == pytest.approx(expected, rel=1e-4)


def test_the_ema_follows_the_weights_after_the_outer_step(out):
    average = reference.flat(reference.first_model().state_dict())
    for step, record in reference.simulate(N, reference.diloco(SYNCS)).items():
        average = average.lerp(record.mean, 1 - min(0.3, (1 + step) / (10 + step)))
    assert_final(out / "diloco", average, "ema")


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("local-sgd", 3 * 4 * P),
        ("moments", 3 * 3 * 4 * P),
        ("buffers", 3 * 4 * (P + 20 + 20)),  # BatchNorm's weights, and its statistics
        ("diloco", 3 * 4 * P),
        ("int8-diloco", 3 * 6 * (256 + 4)),  # two blocks and their scales for each process
        # Four means, 2 + 2 + 1 bits for each kept entry, and a bit for every 4 entries, of 60, 10, 100, 500 and 50.
        ("sparseloco", 3 * (10 * 16 + 10 + 4 * 2 + 3 * 16 + 78 + 8)),
        ("random", 7 * 4 * round(P / 4)),
        ("sparta-diloco", 7 * 4 * round(P / 4) + 3 * 4 * P),
        ("full-demo", 7 * 4 * P),
        ("demo", 7 * 3 * 6 * (2 + 2 + 3 * (4 + 2) + 20 + 10)),  # the tiles of each layer's weight and bias
    ],
)
def test_bytes(out, name, expected):
    assert curve(out / name, "comm/bytes")[7] == expected


def test_sparseloco_by_default_sends_300_times_fewer_bytes_than_ddp(out):
    result, sent = summary(out / "gpt"), curve(out / "gpt", "comm/bytes")[16]
    assert result["processes"] == N
    assert 0 < 300 * sent <= 16 * 4 * result["parameters"]


def test_early_stopping_inside_a_round(out):
    assert (summary(out / "patience")["status"], summary(out / "patience")["step"]) == ("early-stopped", 2)
    assert_final(out / "patience", reference.simulate(N, reference.local_sgd(()))[2].mean)


@pytest.mark.parametrize("name", RESUMED)
def test_a_resume_inside_a_round_is_bit_identical(out, name):
    assert "resuming from" in (out / f"broken-{name}" / "train.log").read_text()
    assert_identical(out / f"whole-{name}", out / f"broken-{name}")
    assert_close(weights(out / f"whole-{name}", name="ema"), weights(out / f"broken-{name}", name="ema"), 0)
    assert untimed(summary(out / f"whole-{name}")) == untimed(summary(out / f"broken-{name}"))


def test_probes_never_change_training(out):
    assert_close(weights(out / "unprobed"), weights(out / "whole-sparta-diloco"), 0)


def test_a_stop_inside_a_round_counts_all_and_logs_nothing(out):
    records = reference.simulate(N, reference.diloco(SYNCS), steps=5)
    assert summary(out / "stopped")["train/count"] == sum(record.count for record in records.values())
    assert list(curve(out / "stopped", "train/loss")) == [3]


@pytest.mark.parametrize(("name", "case"), [("stopped", "diloco"), ("apart", "random")])
def test_another_process_count_is_refused_while_the_replicas_differ(out, name, case):
    with pytest.raises(ValueError, match="between global syncs by 3 processes, not 1"):
        run("--task", TOY, "--out", out / name, CASES[case])


def test_another_process_count_goes_on_from_a_global_sync(out):
    run("--task", TOY, "--out", out / "at-sync", CASES["diloco"])
    outer = reference.diloco(SYNCS)
    model = reference.first_model()
    torch.nn.utils.vector_to_parameters(reference.simulate(N, outer, steps=3)[3].mean, model.parameters())
    assert_final(out / "at-sync", reference.simulate(1, outer, model=model, done=3)[7].mean)


def test_another_process_count_loses_no_unlogged_rows(out):
    run("--task", TOY, "--out", out / "unlogged", CASES["every-step"])
    for name in ("train/rows", "train/count"):
        assert curve(out / "unlogged", name)[7] == curve(out / "every-step", name)[7]
