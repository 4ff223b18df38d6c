"""What the server of forks.py does once, so that none of its forks has to."""

import gc
import importlib
import os
import site
import sys

import forks  # noqa: F401

import trueloop  # noqa: F401 (before torch, which it imports with settings of its own)

SLOW_IMPORTS = [
    "accelerate.commands.launch",
    "pytest",
    "torch._dynamo",
    "torch.distributed.checkpoint",
    "torch.distributed.fsdp",
    "torch.distributed.run",
    "torch.utils.tensorboard",
]
for name in SLOW_IMPORTS:
    importlib.import_module(name)

# What any new Python finds. A .pth file, as of `pip install -e`, may name a folder that PYTHONPATH has too.
sys.path[:] = [place for place in sys.path if place not in os.environ["PYTHONPATH"].split(os.pathsep)]
for folder in site.getsitepackages():
    site.addsitedir(folder)
INSTALLED = list(sys.path)

gc.freeze()  # or each fork's first collection would copy all that the imports made
