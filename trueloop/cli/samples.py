"""For a new project's smoke test: each function writes a little data for its task, and returns the flags for it."""

from pathlib import Path


def own(folder: Path) -> str:
    """If your task needs data, write a little into `folder`, and return its flags, such as "--data sample.csv"."""
    return ""


def text(folder: Path) -> str:
    (folder / "sample.txt").write_text("".join(f"{n} times two is {2 * n}.\n" for n in range(400)))
    return "--data sample.txt"


def tabular(folder: Path) -> str:
    rows = [f"{n % 17},{'red' if n % 3 else 'blue'},{'high' if n % 17 > 8 else 'low'}\n" for n in range(200)]
    (folder / "sample.csv").write_text("size,colour,level\n" + "".join(rows))
    return "--task tabular --data sample.csv --target level"


def forecast(folder: Path) -> str:
    rows = [f"2024-01-{1 + n // 24:02d} {n % 24:02d}:00,{n % 24},{n % 5}\n" for n in range(600)]
    (folder / "sample.csv").write_text("time,load,price\n" + "".join(rows))
    return "--task forecast --data sample.csv --lookback 48 --horizon 12"


def seq2seq(folder: Path) -> str:
    words = ["".join("abcdefghij"[int(digit)] for digit in str(n)) for n in range(100, 400)]
    (folder / "sample.csv").write_text("word,mirrored\n" + "".join(f"{word},{word[::-1]}\n" for word in words))
    return "--task seq2seq --data sample.csv --source word --target mirrored"


def images(folder: Path) -> str:
    from PIL import Image

    for label, blue in (("dark", 0), ("blue", 255)):
        (folder / "sample" / label).mkdir(parents=True)
        for n in range(30):
            Image.new("RGB", (16, 16), (n, 2 * n, blue)).save(folder / "sample" / label / f"{n}.png")
    return "--task images --data sample"


def classify(folder: Path) -> str:
    rows = [f"Day {n} was {mood},{mood}\n" for n in range(30) for mood in ("good", "bad")]
    (folder / "sample.csv").write_text("text,label\n" + "".join(rows))
    return "--task classify --data sample.csv"  # downloads the task's default model


def finetune(folder: Path) -> str:
    (folder / "sample.txt").write_text("".join(f"{n} times two is {2 * n}.\n" for n in range(60)))
    return "--task finetune --data sample.txt --context 16"  # downloads the task's default model
