"""The program that `launching` keeps in its process group, with all signals blocked.

It is told the number of the launched process, and then asked for signals, one a line. One that it got too was sent to
the whole group. If its input ends, the launcher has been killed, and the launched process must not stay as an orphan.
"""

import contextlib
import os
import signal
import sys


def _serve() -> None:
    lines = map(int, sys.stdin.buffer)
    if (launched := next(lines, None)) is None:
        return
    with contextlib.suppress(OSError):
        os.write(1, b"y")
        for number in lines:
            if has_got := number in signal.sigpending():
                signal.sigwait([number])
            os.write(1, b"y" if has_got else b"n")
    with contextlib.suppress(OSError):
        os.kill(launched, signal.SIGKILL)


if __name__ == "__main__":
    _serve()
