"""Import a package that only some tasks need."""

import importlib
from types import ModuleType


def require(module: str, package: str = "") -> ModuleType:
    """Import `module`, or say how to install it. `package` is its name for pip, where that differs."""
    top = module.partition(".")[0]
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if (error.name or top).partition(".")[0] != top:
            raise  # it is installed, and something that it needs is not
        package = package or top
        raise ImportError(f"this needs the package {package}; run: pip install {package}") from None
