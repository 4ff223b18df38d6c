"""For files that import `extras.*`, which is in trueloop/extras/."""

import trueloop.compat  # noqa: F401

__path__: list[str] = []
