"""The files of one checkpoint, read without running code that they name. Importing this module is slow."""

import io
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp

from trueloop.base import checksums, unpickling


class Reader(dcp.FileSystemReader):
    def read_metadata(self, *_: Any, **__: Any) -> dcp.Metadata:
        with checksums.whole_index(Path(self.path)).open("rb") as file:
            return unpickling.load(file)


class Planner(dcp.DefaultLoadPlanner):
    def load_bytes(self, read_item: Any, value: io.BytesIO) -> None:
        self.state_dict[read_item.dest_index.fqn] = unpickling.from_bytes(value.read())


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        try:
            self.entries: dict[str, Any] = Reader(folder).read_metadata().state_dict_metadata
        except Exception as error:  # without checksums, a damaged index can raise nearly anything
            raise OSError(f"{type(error).__name__} {error}") from error
        self.tensors = {key for key, entry in self.entries.items() if isinstance(entry, dcp.TensorStorageMetadata)}

    def objects(self, keys: Any) -> dict[str, Any]:
        return self.read_into(dict.fromkeys(keys))

    def read_into(self, rooms: dict[str, Any]) -> dict[str, Any]:
        """A sharded tensor gets only this process's part."""
        try:
            dcp.load(rooms, storage_reader=Reader(self.folder), planner=Planner(False, False), no_dist=True)
        except dcp.CheckpointException as error:
            raise OSError(str(error).strip().splitlines()[-1]) from error
        return rooms
