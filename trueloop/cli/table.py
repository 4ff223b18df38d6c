"""The table of `trueloop compare`, with a row for each group of runs, as text or as CSV."""

import csv
import io
import itertools
from typing import Any, NamedTuple

from trueloop.cli.outcomes import DRAWS
from trueloop.cli.ranking import Group, mean, spread
from trueloop.messages import flag, printable

Columns = dict[str, list[Any]]  # by heading, with a cell for each group
MISSING = object()  # unlike None, which is the value of many settings
GAP = "  "
MOST_NUMBER_WIDTH = 12


class Score(NamedTuple):
    mean: float | None
    spread: float | None


def columns_of(groups: list[Group], scores: list[str], each: bool) -> Columns:
    """What differs between the groups, and their results. With `each`, the layout and logging may differ too."""
    firsts = [group[0] for group in groups]
    settings = differing([run.settings if each else run.shaping for run in firsts])
    if any(branches := [run.shaping.get("branch") for run in firsts]):  # even if all have one origin
        settings["branch"] = [each or MISSING for each in branches]
    columns = {flag(name): cells for name, cells in settings.items()}
    columns |= differing([run.origin for run in firsts])
    for name in DRAWS:
        drawn = [sorted({run.draw[name] for run in group if name in run.draw}) for group in groups]
        if any(len(numbers) > 1 or numbers != drawn[0] for numbers in drawn):
            columns[flag(name)] = [as_ranges(numbers) or MISSING for numbers in drawn]
    columns["runs"] = list(map(len, groups))
    columns["status"] = [" or ".join(sorted({run.status for run in group})) for group in groups]
    if each or not all(run.is_over for run in firsts):
        columns["step"] = [group[0].step if len({run.step for run in group}) == 1 else MISSING for group in groups]
    if any(warnings := [sum(run.warnings for run in group) for group in groups]):
        columns["warnings"] = warnings
    columns |= {name: [Score(mean(group, name), spread(group, name)) for group in groups] for name in scores}
    return columns | {"folder": [str(run.folder) for run in firsts]}


def differing(facts: list[dict[str, Any]]) -> Columns:
    columns = {name: [each.get(name, MISSING) for each in facts] for name in sorted(set().union(*facts))}
    return {name: cells for name, cells in columns.items() if any(cell != cells[0] for cell in cells)}


def as_ranges(numbers: list[int]) -> str:
    """0, 1, 2 and 5 are "0..2 5". A spreadsheet would take 0-2 for a date."""
    stretches = itertools.groupby(numbers, lambda number: number - numbers.index(number))
    ranges = [list(stretch) for _, stretch in stretches]
    return " ".join(f"{each[0]}..{each[-1]}" if len(each) > 1 else str(each[0]) for each in ranges)


def as_text(columns: Columns, width: float) -> str:
    """Columns that do not fit the width go on below, behind the rows' numbers again."""
    numbers = padded(["", *map(str, range(1, len(columns["runs"]) + 1))])
    blocks = [[numbers]]
    for heading, cells in columns.items():
        column = padded([one_line(heading), *texts_of(cells)])
        if len(blocks[-1]) > 1 and len(GAP.join(each[0] for each in [*blocks[-1], column])) > width:
            blocks.append([numbers])
        blocks[-1].append(column)
    return "\n\n".join("\n".join(GAP.join(row).rstrip() for row in zip(*block, strict=True)) for block in blocks)


def padded(texts: list[str]) -> list[str]:
    width = max(map(len, texts))
    return [text.ljust(width) for text in texts]


def texts_of(cells: list[Any]) -> list[str]:
    if not isinstance(cells[0], Score):
        return list(map(text_of, cells))
    means = padded(["-" if cell.mean is None else rounded(cell.mean, 5) for cell in cells])
    spreads = ["" if cell.spread is None else f" ± {rounded(cell.spread, 2)}" for cell in cells]
    return list(map(str.__add__, means, spreads))


def text_of(cell: Any) -> str:
    if isinstance(cell, float) and len(str(cell)) > MOST_NUMBER_WIDTH:  # as a search draws them
        return rounded(cell, 5)
    return "-" if cell is MISSING else one_line(cell) or '""'


def rounded(number: float, digits: int) -> str:
    """To so many digits, but 45123 and not 4.5e+04."""
    return f"{number:.0f}" if 10 ** (digits - 1) <= abs(number) < 1e7 else f"{number:.{digits}g}"


def as_csv(columns: Columns) -> str:
    """Scores keep all their digits, and each spread has a column of its own."""
    plain: Columns = {}
    for heading, cells in columns.items():
        if isinstance(cells[0], Score):
            plain[heading] = [MISSING if cell.mean is None else cell.mean for cell in cells]
            plain[f"{heading} std"] = [MISSING if cell.spread is None else cell.spread for cell in cells]
        elif heading.startswith("--"):
            name = heading.removeprefix("--").replace("-", "_")
            plain[f"setting:{name}" if name in columns else name] = cells
        else:
            plain[heading] = cells
    text = io.StringIO()
    rows = [plain, *zip(*plain.values(), strict=True)]
    csv.writer(text, lineterminator="\n").writerows(map(as_cell, row) for row in rows)
    return text.getvalue().removesuffix("\n")


def as_cell(value: Any) -> Any:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe. Numbers stay numbers."""
    if isinstance(value, int | float):
        return value
    text = "" if value is MISSING else one_line(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def one_line(value: Any) -> str:
    text = ",".join(map(str, value)) if isinstance(value, list) else str(value)  # as a flag takes it
    return printable(text).replace("\n", "\\n").replace("\t", "\\t")
