"""Started by the launcher in place of train.py: several runs in the same processes, since a launch costs seconds."""

import json
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))
import train

for index, argv in enumerate(json.loads(Path(sys.argv[1]).read_text())):
    print(f"run {index}: {argv}", flush=True)
    train.main(argv)

if Path("/proc/self/task").exists():  # a thread that is left can abort the process as it exits
    threads = [path.read_text().strip() for path in Path("/proc/self/task").glob("*/comm")]
    assert "pt_gloo_runloop" not in threads, threads
