"""Run a command on N simulated machines, each with a link of limited speed to one switch.

    unshare --user --map-root-user --net python slow_link.py MACHINES MBIT COMMAND...

Everything is made inside the caller's new network namespace, and ends with it. Needs Linux and iproute2.
"""

import os
import shutil
import subprocess
import sys
import time
from contextlib import ExitStack

from torch.distributed import TCPStore

SWITCH = "10.0.0.254"
ISOLATED = ["unshare", "--user", "--map-root-user", "--net"]


def command(machines: int, mbit: int, *words: str) -> list[str]:
    return [*ISOLATED, sys.executable, __file__, str(machines), str(mbit), *words]


def available() -> bool:
    tools = all(map(shutil.which, ["unshare", "nsenter", "ip", "tc"]))
    return tools and subprocess.run(command(1, 1, "true"), capture_output=True).returncode == 0


def configure(prefix: list[str], *lines: str) -> None:
    for line in lines:
        subprocess.run([*prefix, *line.split()], check=True)


def add_machine(rank: int, mbit: int, cleanup: ExitStack) -> list[str]:
    """Returns the words that run a command on it. It lasts as long as its `cat` has an open input."""
    holder = subprocess.Popen(
        ["unshare", "--net", "sh", "-c", "echo; exec cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    )
    cleanup.enter_context(holder)
    assert holder.stdout and holder.stdout.readline(), "cannot make a network namespace"
    inside = ["nsenter", "--target", str(holder.pid), "--net"]
    limit = f"root tbf rate {mbit}mbit burst 4kb limit 16mb"  # a larger burst would let whole messages pass unslowed
    configure(
        [],
        f"ip link add name port{rank} type veth peer name eth0 netns {holder.pid}",
        f"ip link set port{rank} master switch up",
        f"tc qdisc add dev port{rank} {limit}",
    )
    configure(
        inside,
        f"ip address add 10.0.0.{rank + 1}/24 dev eth0",
        "ip link set eth0 up",
        "ip link set lo up",
        f"tc qdisc add dev eth0 {limit}",
    )
    return inside


def main(machines: int, mbit: int, words: list[str]) -> int:
    if "state UP" in subprocess.check_output(["ip", "link"], text=True):
        sys.exit(f"this is a network in use; run it under `{' '.join(ISOLATED)}`")
    configure([], "ip link add name switch type bridge", "ip link set switch up", "ip link set lo up")
    configure([], f"ip address add {SWITCH}/24 dev switch")
    store = TCPStore(SWITCH, 0, is_master=True, wait_for_workers=False)  # as under torchrun, it outlives each run
    shared = {"WORLD_SIZE": str(machines), "LOCAL_WORLD_SIZE": "1", "LOCAL_RANK": "0", "GLOO_SOCKET_IFNAME": "eth0"}
    shared |= {"MASTER_ADDR": SWITCH, "MASTER_PORT": str(store.port), "TORCHELASTIC_USE_AGENT_STORE": "True"}
    with ExitStack() as cleanup:
        jobs = []
        for rank, inside in enumerate([add_machine(rank, mbit, cleanup) for rank in range(machines)]):
            jobs.append(subprocess.Popen([*inside, *words], env=os.environ | shared | {"RANK": str(rank)}))
            cleanup.callback(jobs[-1].kill)
        while None in (codes := [job.poll() for job in jobs]) and not any(codes):
            time.sleep(0.2)
    return int(any(codes))


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3:]))
