"""What models need in a process that lives on, and runs cell after cell."""

import sys
from typing import Any

GRADIENTS_DROPPED = "The gradients of the unfinished step were dropped."


def current_shell() -> Any:
    """IPython's, or None in a script, which need not have it installed."""
    return sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
