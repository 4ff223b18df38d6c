"""The files of best/ and final/."""

import hashlib
from contextlib import suppress
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from trueloop.base import checksums, mapped, run_files, secrets, small_files
from trueloop.base.tensors import bytes_of, full_tensor, is_sharded
from trueloop.config.warm_start import is_in_a_run
from trueloop.forward.model_state import frozen_names
from trueloop.messages import require
from trueloop.processes import here

SEALED = [f"{stem}.{kind}" for stem in ("model", "ema") for kind in ("safetensors", "extra.pt")]


def best_probe(out: Path) -> dict[str, Any]:
    return small_files.read(out, "best/probe.json") or {}


def frozen_checksum(folder: Path) -> str | None:
    """Of the weights that the run left out of this folder."""
    of_the_run = run_files.read_config(folder.parent) if is_in_a_run(folder) else {}
    return small_files.read_one(folder / "frozen.json") or of_the_run.get("frozen")


def seal_anew(folder: Path) -> None:
    """Weights whose checksums were lost get new ones, if they can be read."""
    names = {name for name in SEALED if (folder / name).is_file()}
    if not checksums.damage(folder) and names - checksums.listed(folder).keys():
        with suppress(SafetensorError, OSError):
            safe_open(folder / "model.safetensors", "pt")
            checksums.seal(folder, sorted(names))


def write_fact(path: Path, value: Any) -> None:
    text = (secrets.as_json(value, indent=2) + "\n").encode()
    if not path.exists() or path.read_bytes() != text:
        with checksums.replacing_sealed(path) as draft:
            draft.write_bytes(text)


def write(folder: Path, stem: str, weights: dict[str, Any]) -> None:
    """On all processes. What safetensors cannot hold, such as extra state or a sparse buffer, goes beside it."""
    plain = {key: on_main_host(value) for key, value in weights.items() if fits_safetensors(value)}
    if here.rank == 0:
        with checksums.replacing_sealed(folder / f"{stem}.safetensors") as draft:
            safetensors.torch.save_file(plain, draft, metadata={"format": "pt"})
        if rest := {key: value for key, value in weights.items() if key not in plain}:
            on_host = {key: value.cpu() if torch.is_tensor(value) else value for key, value in rest.items()}
            with checksums.replacing_sealed(folder / f"{stem}.extra.pt") as draft:
                torch.save(on_host, draft)
        else:  # that of earlier weights
            checksums.remove_sealed(folder / f"{stem}.extra.pt")


def on_main_host(tensor: Tensor) -> Any:
    """A copy, since safetensors refuses tied weights."""
    whole = full_tensor(tensor).detach()
    if here.rank > 0:
        return None
    return mapped.copy_of(whole) if is_sharded(tensor) else whole.to("cpu", copy=True).contiguous()


def fits_safetensors(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided and value.dtype != torch.complex128


def read(path: Path) -> dict[str, Any]:
    """A .safetensors file, with what `write` put beside it. Runs no pickled code."""
    checksums.require_whole(path.parent)
    extra = path.with_suffix(".extra.pt")
    try:
        rest = torch.load(extra, map_location="cpu", weights_only=True) if extra.exists() else {}
        return safetensors.torch.load_file(path) | rest
    except Exception as error:
        raise ValueError(f"{path} is damaged, or holds objects other than tensors: {error}") from error


def require_frozen(model: nn.Module, checksum: str, folder: Path) -> None:
    """The model must have the frozen weights that a run with SAVE_FROZEN = False did not save."""
    same = checksum_of(model, frozen_names(model)) == checksum
    require(same, f"{folder} was trained beside other frozen weights; build the model as that run did")


def checksum_of(model: nn.Module, names: set[str]) -> str | None:
    hashed, state = hashlib.sha256(), model.state_dict()
    for name in sorted(names):
        hashed.update(bytes_of(state[name]).cpu().numpy().data)
        mapped.release([state[name]])
    return hashed.hexdigest()[:16] if names else None
