"""Rank runs by their monitored validation score. Those that differ only in seed or fold share a row, and a mean."""

import argparse
import math
import os
import shutil
import sys
from pathlib import Path

from trueloop.cli import curves, outcomes, ranking, table
from trueloop.cli.outcomes import Outcome
from trueloop.cli.ranking import Group
from trueloop.cli.table import one_line
from trueloop.messages import require, say

MOST_CURVES = 9  # each is drawn with the one digit of its row


def compare_command(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="trueloop compare", description=__doc__)
    parser.add_argument("folders", type=Path, nargs="+", metavar="RUN")
    parser.add_argument("--each", action="store_true", help="a row for each run, and no means")
    parser.add_argument("--csv", action="store_true", help="print the table alone, as CSV")
    parser.add_argument("--scores", nargs="+", metavar="NAME", help="default: all, of each held-out split")
    parser.add_argument("--curves", nargs="+", metavar="NAME", help="default: train/loss and the monitored score")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="a new PNG, SVG or PDF of them; needs matplotlib")
    args = parser.parse_args(argv)
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="replace")
    try:
        compare(read_runs(args.folders), args)
    except (ValueError, OSError, ImportError) as error:
        sys.exit(f"error: {one_line(error)}")


def compare(runs: list[Outcome], args: argparse.Namespace) -> None:
    require(args.plot or not (args.csv and args.curves), "--csv prints no curves; drop --curves, or add --plot")
    groups = [[run] for run in runs] if args.each else ranking.groups_of(runs)
    doubts = list(ranking.doubts_on_runs(groups))
    groups = list(map(ranking.without_repeats, groups))
    monitor, mode = ranking.criterion(runs) or ("", "")
    groups = ranking.ranked(groups, monitor, mode)
    doubts += ranking.doubts_on_rows(groups, monitor)

    columns = table.columns_of(groups, scores_to_show(runs, monitor, args.scores), args.each)
    charts = charts_of(groups[:MOST_CURVES], monitor, args.curves)
    if args.plot:
        curves.save_picture(charts, args.plot)
    if args.csv:
        say(table.as_csv(columns), sys.stdout)
    else:
        width = shutil.get_terminal_size().columns if sys.stdout.isatty() else math.inf  # grep wants whole rows
        parts = [caption(groups, monitor, mode), table.as_text(columns, width)]
        parts += [as_chart(name, chart, len(groups)) for name, chart in charts.items()]
        say("\n\n".join(parts + [f"wrote {one_line(args.plot)}"] * bool(args.plot)), sys.stdout)
    for doubt in [] if args.each else doubts:  # they are all about means
        warn(doubt)


def read_runs(folders: list[Path]) -> list[Outcome]:
    runs = []
    for folder in {os.path.realpath(folder): folder for folder in folders}.values():
        try:
            runs.append(outcomes.read(folder))
        except (ValueError, OSError) as error:
            warn(f"left out {folder}: {error}")
        except (KeyError, TypeError, AttributeError) as error:
            warn(f"left out {folder}: its config.json or summary.json is damaged ({error!r})")
    require(runs, "there is no run to compare; give run folders, such as runs/*")
    return runs


def scores_to_show(runs: list[Outcome], monitor: str, asked: list[str] | None) -> list[str]:
    """The monitored one comes first, and then the same score of the other splits."""
    names = list(dict.fromkeys(name for run in runs for name in run.scores))
    for name in asked or []:
        require(name in names, f"no run has the score {name}; --scores takes {', '.join(names)}")
    kinds = list(dict.fromkeys(name.partition("/")[2] for name in [monitor, *names]))
    return asked or sorted(names, key=lambda name: (name != monitor, kinds.index(name.partition("/")[2])))


def caption(groups: list[Group], monitor: str, mode: str) -> str:
    order = f"the {'lowest' if mode == 'min' else 'highest'} {one_line(monitor)} first"
    means = "; scores are the mean ± the standard deviation of a row's runs" * any(len(each) > 1 for each in groups)
    return (order if monitor else "not ranked, since no run has a validation score") + means


def charts_of(groups: list[Group], monitor: str, asked: list[str] | None) -> dict[str, dict[str, curves.Curve]]:
    """By score and folder. A row's first run stands for it."""
    runs = [group[0] for group in groups]
    logged = list(dict.fromkeys(name for run in runs for name in run.history))
    for name in asked or []:
        require(name in logged, f"no run to draw has logged {name}; --curves takes {', '.join(logged)}")
    names = asked or [name for name in ("train/loss", monitor) if name in logged]
    return {name: {str(run.folder): run.history.get(name, {}) for run in runs} for name in names}


def as_chart(name: str, chart: dict[str, curves.Curve], rows: int) -> str:
    heading = one_line(name) + f", of rows 1 to {MOST_CURVES}" * (rows > MOST_CURVES)
    return f"{heading}\n" + curves.as_text({str(row): curve for row, curve in enumerate(chart.values(), 1)})


def warn(message: str) -> None:
    say(f"warning: {one_line(message)}", sys.stderr)


if __name__ == "__main__":
    compare_command(sys.argv[1:])
