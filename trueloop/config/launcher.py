"""What `accelerate launch` was asked for. It is honoured or refused, never ignored."""

import os
import re
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import yaml

from trueloop.base.accelerate_patches import SWITCHES
from trueloop.config.flags import Words
from trueloop.messages import require
from trueloop.processes import gather

UNSUPPORTED = (
    r"(deepspeed|megatron_lm|offload_params|checkpointing_offload|forward_prefetch)=true"
    r"|ignored_modules|(strategy|after_forward)=(no_shard|3)|parallelism_config_[tcs]p_size[ =](?!1\b)"
    r"|(?<=\s__)(\w*(deepspeed|megatron_lm|fp8)\w*|zero(_stage|3)\w*|offload_\w+|gradient_clipping)"
)
WORLD_SIZES = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE")  # by torchrun, or by MPI
PREFIXES = ("ACCEL", "FSDP", "PARALLELISM")  # of the variables that the launcher sets
LAUNCHERS = {"launch", "accelerate.commands.launch", "accelerate-launch"}


def launcher_options() -> list[str] | None:
    """The launcher's own command line, since some of it never reaches the environment. None without a launcher."""
    with suppress(psutil.Error):
        command = psutil.Process(os.getppid()).cmdline()
        if LAUNCHERS & {Path(word).name for word in command}:
            return command[: -len(sys.argv)]  # without the script and its own flags
    return None


def read_launcher() -> Words:
    """The launcher's settings as flags of ours."""
    options = launcher_options()
    variables = [f"{name}={value}" for name, value in os.environ.items() if name.startswith(PREFIXES)]
    asked = " ".join(variables + (options or [])).lower().replace("-", "_")
    if unsupported := re.search(UNSUPPORTED, asked):
        raise ValueError(f"the launcher's {unsupported[0].strip(' =')} is not supported; drop it")
    require(
        not re.search(r"gradient_accumulation_steps[ =](?!1\b)", asked),
        "drop the launcher's gradient_accumulation_steps, which never reaches a script; "
        "put --gradient-accumulation-steps after train.py",
    )
    for group, switch in SWITCHES.items():
        if (found := re.search(rf"\s__({group}_\w+)", asked)) and switch not in os.environ:
            raise ValueError(f"the launcher's --{found[1]} has no effect without its --use_{group}; add that")
    if options is not None and os.environ.keys().isdisjoint(WORLD_SIZES):
        ignored = "the launcher ignored --num_processes, and started one"
        require(processes_asked_for(options) == 1, f"{ignored}; give it --config_file accelerate_config.yaml")
    flags: Words = {}
    if precision := re.findall(r"accelerate_mixed_precision=(?!no)(\w+)", asked):
        flags["mixed_precision"] = [precision]
    if any(os.getenv(switch, "").lower() == "true" for switch in SWITCHES.values()):
        flags["parallel"] = [["fsdp"]]
    return flags


def hybrid_replicas(processes: int) -> int:
    """How many copies of the sharded model the launcher was asked for."""
    replicas, shards = (int(os.getenv(f"PARALLELISM_CONFIG_DP_{kind}_SIZE", "1")) for kind in ("REPLICATE", "SHARD"))
    if replicas * shards > 1:
        sizes = f"the launcher's dp sizes, {replicas} x {shards}"
        require(replicas * shards == processes, f"{sizes}, must make {processes}")
        require(shards > 1, "the launcher's dp_shard_size of 1 shards nothing; drop its FSDP options to get DDP")
        return replicas
    strategies = " ".join(os.getenv(f"FSDP_{name}", "") for name in ("SHARDING_STRATEGY", "RESHARD_AFTER_FORWARD"))
    if not re.search(r"hybrid|[45]", strategies.lower()):
        return 1
    each = set(gather(int(os.getenv("LOCAL_WORLD_SIZE", "1"))))
    require(len(each) == 1 and min(each) > 1, "hybrid sharding needs equally many processes on each machine, 2 or more")
    return processes // min(each)


def is_elastic() -> bool:
    """Whether torchrun may take machines in and out."""
    with suppress(psutil.Error):
        return ":" in (option(psutil.Process(os.getppid()).cmdline(), "nnodes") or "")
    return False


def option(options: list[str], name: str) -> str | None:
    words = [part for word in options for part in word.split("=", 1)]
    places = [index for index, word in enumerate(words[:-1]) if word.replace("-", "_") == f"__{name}"]
    return words[places[-1] + 1] if places else None


def processes_asked_for(options: list[str]) -> int:
    """By flag, or by a MULTI_CPU launch file, for which Accelerate starts one process unless MPI does it."""
    if count := option(options, "num_processes"):
        return int(count) if count.isdigit() else 0
    home = os.getenv("HF_HOME", os.path.join(os.getenv("XDG_CACHE_HOME", "~/.cache"), "huggingface"))
    path = Path(os.path.expanduser(option(options, "config_file") or f"{home}/accelerate/default_config.yaml"))
    launch_file = yaml.safe_load(path.read_bytes()) if path.is_file() else {}
    return launch_file.get("num_processes", 1) if launch_file.get("distributed_type") == "MULTI_CPU" else 1


def threads_asked_for() -> int | None:
    """OMP_NUM_THREADS, unless it is the 1 that a launcher sets when nobody asked."""
    asked = os.getenv("OMP_NUM_THREADS", "").split(",")[0]
    if not asked.isdigit() or int(asked) == 0:
        return None
    with suppress(psutil.Error):
        parent = psutil.Process(os.getppid())
        launched = launcher_options() is not None or "TORCHELASTIC_RUN_ID" in os.environ
        by_user = "OMP_NUM_THREADS" in parent.environ() or option(parent.cmdline(), "num_cpu_threads_per_process")
        if asked == "1" and launched and not by_user:
            return None
    return int(asked)
