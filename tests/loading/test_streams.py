"""A stream resumes where it stopped, and is read again only where exactness needs it."""

import pytest
from helpers import assert_identical, curve, launch_many, run

TASK = """
import datasets
from toy_task import *

ROWS, READ = make_rows(120, 1), Path(__file__).with_name("read.txt")

def noted(number):
    with READ.open("a") as file:
        print(number, file=file)
    return {"number": number}

def of_datasets():
    shards = [range(start, start + 10) for start in range(0, 120, 10)]
    read = lambda shards: (noted(number) for shard in shards for number in shard)
    return datasets.IterableDataset.from_generator(read, gen_kwargs={"shards": shards})

class Counted:
    place = 0
    def __iter__(self):
        while self.place < 120:
            self.place += 1
            yield noted(self.place - 1) | {"noise": any_noise()}
        self.place = 0
    def state_dict(self):
        return {"place": self.place}
    def load_state_dict(self, saved):
        self.place = saved["place"]

class Forgetful(Counted):
    "It reads ahead, and leaves that out of its state."
    def __iter__(self):
        rows = super().__iter__()
        while chunk := [row for _, row in zip(range(30), rows)]:
            yield from chunk

def collate(rows):
    number, inputs, *rest = torch.utils.data.default_collate([ROWS[row["number"]] for row in rows])
    return number, inputs + torch.tensor([[row.get("noise", 0.0)] for row in rows]), *rest

def load_data(cfg):
    return {"train": STREAM}, {}
"""
A_SHARD = 10 + 8  # and the first rows, by which the data is known
STREAMS = {  # the stream, more flags, and the most rows that a resume at update 27 may read again
    "datasets": ("of_datasets()", "", A_SHARD),
    "its own state and noise": ("Counted()", "", A_SHARD),
    "in a DataLoader": ("torch.utils.data.DataLoader(of_datasets(), 8, collate_fn=collate)", "", A_SHARD),
    "our buffer": ("of_datasets()", "--shuffle-buffer 20", A_SHARD),
    "the buffer of datasets": ("of_datasets().shuffle(seed=1, buffer_size=20)", "", 120 + 60),
    "a state that misleads": ("Forgetful()", "", 1000),
}


def flags_for(folder, stream):
    (folder / "task.py").write_text(TASK.replace("STREAM", stream))
    return ["--task", folder / "task.py", "--steps 34 --eval-every 0 --checkpoint-every 0 --out"]


def rows_read(folder):
    count = len((folder / "read.txt").read_text().split())
    (folder / "read.txt").unlink()
    return count


@pytest.mark.parametrize("name", STREAMS)
def test_a_resume_is_bit_identical_and_reads_little_again(tmp_path, name):
    stream, more, most_again = STREAMS[name]
    flags = flags_for(tmp_path, stream)
    run(*flags, tmp_path / "whole", more)
    rows_read(tmp_path)
    for stop in (0, 2, 15, 27):  # the third is the stream's end
        run(*flags, tmp_path / "broken", more, "--stop-at", stop, "--checkpoint-every 7")
    rows_read(tmp_path)
    run(*flags, tmp_path / "broken", more)
    assert_identical(tmp_path / "broken", tmp_path / "whole")
    assert rows_read(tmp_path) <= 7 * 8 + 20 * bool(more) + most_again


def test_our_buffer_shuffles_gives_each_row_once_and_moves_to_two_processes(tmp_path):
    flags = ["--shuffle-buffer 40 --deterministic --micro-batch-size 4", *flags_for(tmp_path, "Counted()")]
    run(*flags, tmp_path / "whole", "--journal", tmp_path)
    rows = [int(row) for line in (tmp_path / "0.txt").read_text().splitlines() for row in line.split()[1:]]
    assert sorted(rows[:120]) == sorted(rows[120:240]) == list(range(120)) != rows[:120] != rows[120:240]
    launch_many(2, [[*flags, tmp_path / "moved", "--stop-at 20"]])
    run(*flags, tmp_path / "moved")
    assert_identical(tmp_path / "moved", tmp_path / "whole")
    assert curve(tmp_path / "moved", "train/rows")[34] == 34 * 8


def test_a_buffer_needs_a_stream(tmp_path):
    with pytest.raises(ValueError, match="--shuffle-buffer needs a stream"):
        run(*flags_for(tmp_path, "[{'number': 0}]"), tmp_path / "run", "--shuffle-buffer 5")
