"""Ready-made tasks, a file each."""

import trueloop.compat  # noqa: F401  # for files that import the readers from here
