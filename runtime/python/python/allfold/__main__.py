"""The `allfold` command. It forks, so nothing here may import a module that starts threads."""

import signal
import sys

from allfold._native import _command


def main() -> int:
    """Runs the command, with the signals as this process's parent left them."""
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    if sys.platform != "win32":
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    return _command(["allfold", *sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(main())
