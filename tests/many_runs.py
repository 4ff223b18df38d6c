"""Started in place of train.py: several runs in the same processes."""

import gc
import importlib.util
import json
import sys
from pathlib import Path

script, runs = json.loads(Path(sys.argv[1]).read_text())
sys.path.insert(0, str(Path(__file__).parent.parent))
spec = importlib.util.spec_from_file_location("train", script)
train = sys.modules["train"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(train)

for index, argv in enumerate(runs):
    print(f"run {index}: {argv}", flush=True)
    gc.freeze()  # or the collections that end a run would walk all that the imports and earlier runs have left
    train.main(argv)

if Path("/proc/self/task").exists():  # a thread that is left can abort the process as it exits
    threads = [path.read_text().strip() for path in Path("/proc/self/task").glob("*/comm")]
    assert "pt_gloo_runloop" not in threads, threads
