"""`make check-device`: a few updates on the CPU and on a simulated GPU, with what differs and where the host waits.

trueloop check-device train.py [FLAGS]
"""

import io
import linecache
import os
import sys
import tempfile
import traceback
from collections import Counter
from contextlib import redirect_stdout
from pathlib import Path

UPDATES = 8
SHORT = f"--stop-at {UPDATES} --eval-every {UPDATES} --log-every {UPDATES} --probe-rows 64 --trackers none"
SHORT += " --checkpoint-every 0 --checkpoint-minutes 0 --compile false"
ROUNDING = 1e-3


def main(script, *flags):
    sys.path.insert(0, str(Path(script).resolve().parent))  # a project may have its own copy of trueloop there
    from simulated import runs

    from trueloop.base.run_files import read_history
    from trueloop.config.plugins import load_script

    def logged_and_waits(device, *more):
        with tempfile.TemporaryDirectory() as out:
            try:
                with redirect_stdout(io.StringIO()):
                    _, waits, *_ = runs.run(train.main, [*flags, *SHORT.split(), *more, "--out", out], device)
            except Exception as error:
                sys.exit(f"error: on the {'CPU' if device == 'cpu' else 'simulated GPU'}, {explained(error)}")
            return read_history(Path(out)), waits

    train = load_script(Path(script))
    expected, _ = logged_and_waits("cpu", "--cuda-graphs", "false")
    found, waits = logged_and_waits("sim:0")
    print(difference(found, expected))
    print(places(waits))


def explained(error):
    from trueloop.base.errors import in_a_library, is_refusal, users_line

    if is_refusal(error) and not users_line(error):
        return error
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not in_a_library(frame.filename)]
    *_, frame = (frame for frame in frames if Path(frame.filename).parent.name != "simulated")
    return f"{source(frame.filename, frame.lineno)} fails with {type(error).__name__}: {error}"


def source(file, line):
    return f"{os.path.relpath(file)}, line {line} (`{linecache.getline(file, line).strip()}`)"


def difference(found, expected):
    gaps = {
        name: max(abs(found[name][step] - value) / (abs(value) or 1) for step, value in curve.items())
        for name, curve in expected.items()
        if name.endswith(("/loss", "/grad_norm"))
    }
    if not gaps:
        return "No update had a finite loss, so there is nothing to compare."
    if all(gap < ROUNDING for gap in gaps.values()):
        return f"The result is the CPU's: losses and gradient norms differ by at most {max(gaps.values()):.4%}."
    return (
        f"The result differs from the CPU's: {', '.join(f'{name} by {gap:.2%}' for name, gap in gaps.items())}.\n"
        "Mixed precision explains about 1%, and noise that is drawn in another way on a GPU explains more."
    )


def places(waits):
    if not waits:
        return "No waits were counted: the run was too short, or each update recorded a new graph."
    lines = Counter()
    for (file, line, _), times in sum(waits, Counter()).items():
        lines[source(file, line)] += times / len(waits)
    if not lines:
        return "The host never waits for the GPU in an update."
    listed = [f"  {times:.3g} an update at {place}" for place, times in lines.most_common()]
    return "\n".join(["The host waits for the GPU, which slows a run but does not change it:", *listed])


if __name__ == "__main__":
    if not (sys.argv[1:] and os.path.isfile(sys.argv[1])):
        sys.exit("error: give the script first, and then its flags: trueloop check-device train.py [FLAGS]")
    main(*sys.argv[1:])
