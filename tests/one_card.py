"""Started by the launcher in place of many_runs.py: two NCCL ranks on one card, acting as two machines."""

import os
import runpy
from pathlib import Path

os.environ.update(NCCL_HOSTID=f"machine-{os.environ['RANK']}", LOCAL_RANK="0", LOCAL_WORLD_SIZE="1")
os.environ.update(NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1", NCCL_P2P_DISABLE="1", NCCL_SHM_DISABLE="1")
runpy.run_path(str(Path(__file__).with_name("many_runs.py")), run_name="__main__")
