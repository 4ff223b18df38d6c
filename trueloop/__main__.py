"""`trueloop [flags]` runs train.py.

`init` starts a project, `check-device` tries it on a simulated GPU, `compare` ranks runs, and `merge` folds LoRA in.
"""

import pkgutil
import runpy
import sys

from trueloop.config.plugins import TEMPLATE

COMMANDS = {  # by name, so that only the one that is asked for is imported
    "init": "trueloop.cli.init:init_command",
    "compare": "trueloop.compare:compare_command",
    "merge": "trueloop.language.merge:merge_command",
}


def main() -> None:
    if sys.argv[1:] and sys.argv[1] in COMMANDS:
        pkgutil.resolve_name(COMMANDS[sys.argv[1]])(sys.argv[2:])
        return
    script = TEMPLATE / "train.py"
    if sys.argv[1:2] == ["check-device"]:
        script = TEMPLATE / "tests/check_device.py"
        del sys.argv[1]
    sys.path.insert(0, str(script.parent))  # for this run only, as when it is started as a script
    runpy.run_path(str(script), run_name="__main__")


if __name__ == "__main__":
    main()
