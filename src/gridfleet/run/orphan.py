"""Sees that a child process does not outlive its supervisor, even one that was killed."""

import os
import signal
import threading
import time

GRACE = 3.0


def leave_with_parent() -> None:
    """The parent holds the other end of our standard input, and never writes to it."""

    def watch() -> None:
        while os.read(0, 1024):
            pass
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(GRACE)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
