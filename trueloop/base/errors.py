"""How a run fails: one `error:` line, with the place if it is in the user's code, and the traceback too for a bug."""

import bdb
import dis
import gc
import os
import re
import sys
import sysconfig
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from trueloop.base.files import checksum
from trueloop.base.secrets import masked_text
from trueloop.messages import log, printable

PACKAGE = Path(__file__).parents[1]
LIBRARIES = {Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "platlib")}
SECONDS_TO_EXIT = 5
ADVICE = {  # for errors of torch's whose own words do not lead to the fix
    r"gloo/transport|Connection (closed|reset)|pair closure|Timed out waiting": (
        "another process died, or was silent for --timeout-minutes; see its log."
    ),
    r"mark a variable ready only once": "DDP cannot run reentrant checkpointing; set use_reentrant=False.",
    r"FSDP does not support deepcopy": "AveragedModel and deepcopy cannot copy a sharded model; use trueloop's EMA.",
}


def command_line(main: Callable[[list[str]], Any], update_of: Callable[[Exception], int]) -> None:
    if hasattr(sys.stdout, "reconfigure"):  # a notebook's has none
        sys.stdout.reconfigure(errors="replace")  # a sample may hold any character
    gc.freeze()  # or each full collection, and the exit, would walk all that the imports made
    try:
        main(sys.argv[1:])
    except (KeyboardInterrupt, bdb.BdbQuit):
        print("interrupted; the same command goes on from the last checkpoint, if there is one", file=sys.stderr)
        leave(130)
    except Exception as error:
        report(error, update_of(error))
        if in_a_debugger() and os.getenv("WORLD_SIZE", "1") == "1":
            threading.Thread(target=leave_if_exit_hangs, daemon=True).start()
            raise  # for its post-mortem
        leave(1)


def report(error: Exception, update: int) -> None:
    rank = os.getenv("RANK", "0")
    log.debug("the run failed", exc_info=True)  # to the log file
    time.sleep(0 if rank == "0" else 3)  # if rank 0 fails too, the launcher ends us before we repeat its error
    message = " ".join(str(error).split()) or repr(error)
    if not is_refusal(error):
        if advice := next((text for pattern, text in ADVICE.items() if re.search(pattern, message)), None):
            message = f"{advice} {message[:300]}"
        else:
            print(printable(masked_text(traceback.format_exc())), end="", file=sys.stderr)
    places = [place] if (place := users_line(error)) else []
    if update and (places or not is_refusal(error)):
        places.append(f"update {update}")
    if places:
        message += f" ({', '.join(places)})"
    where = "" if os.getenv("WORLD_SIZE", "1") == "1" else f"rank {rank}: "
    print(f"error: {where}{printable(masked_text(message))}", file=sys.stderr)


def users_line(error: BaseException) -> str | None:
    """The last line outside of libraries, if the user wrote its file. That of a `require` is trueloop's."""
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        path = Path(frame.filename)
        if os.path.isfile(path) and not in_a_library(frame.filename):
            return None if is_shipped(path) else f"{path}, line {frame.lineno}"
    return None


def is_shipped(path: Path) -> bool:
    """In the package, or an unedited copy of the script, a task or a strategy."""
    hashes = PACKAGE / "shipped.json"
    return PACKAGE in path.parents or (hashes.is_file() and checksum(path)[:16] in hashes.read_text())


def is_refusal(error: BaseException) -> bool:
    """Raised on purpose by a task or by trueloop, or a matter of a file or a package. All else is a bug."""
    if isinstance(error, ModuleNotFoundError | FileNotFoundError) or (isinstance(error, OSError) and error.filename):
        return True
    last = error.__traceback__
    if last is None or not isinstance(error, ValueError | OSError | ImportError):
        return False
    while last.tb_next:
        last = last.tb_next
    code = last.tb_frame.f_code
    return dis.opname[code.co_code[last.tb_lasti]] == "RAISE_VARARGS" and not in_a_library(code.co_filename)


def in_a_library(filename: str) -> bool:
    return is_installed(Path(filename)) and PACKAGE not in Path(filename).parents


def is_installed(path: Path) -> bool:
    return any(folder in LIBRARIES or folder.name in ("site-packages", "dist-packages") for folder in path.parents)


def in_a_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return bool(ipython and ipython.get_ipython())


def in_a_debugger() -> bool:
    """Started by pdb or its kin. After `continue` there is no trace function to tell by."""
    return any(frame.f_globals is vars(bdb) for frame, _ in traceback.walk_stack(sys._getframe()))


def leave_if_exit_hangs() -> None:
    threading.main_thread().join()  # until the user quits the debugger
    time.sleep(SECONDS_TO_EXIT)
    leave(1)


def leave(code: int) -> None:
    sys.stdout.flush()
    sys.stderr.flush()
    if in_a_notebook():  # whose kernel must live on
        raise SystemExit(code)
    os._exit(code)  # an orderly exit would wait for processes that may never answer
