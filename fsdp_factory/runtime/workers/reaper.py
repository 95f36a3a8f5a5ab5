"""Ends its process group, and removes the group's folder, once its parent is gone.

It is a process and not a thread of each rank, since a rank may hold the GIL for good and may have children.
"""

import os
import select
import shutil
import signal
import sys

if __name__ == "__main__":
    parent, folder = int(sys.argv[1]), sys.argv[2]
    # The input ends with the parent, unless a fork of the parent still holds it open.
    while os.getppid() == parent and not select.select([sys.stdin], [], [], 0.5)[0]:
        pass
    shutil.rmtree(folder, ignore_errors=True)
    os.killpg(0, signal.SIGKILL)
