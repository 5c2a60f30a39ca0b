"""The `steptime` command, which `python -m steptime` also runs."""

import atexit
import gc
import io
import os
import sys
from typing import NoReturn


def main() -> NoReturn:
    # Start-up and sweeps make many objects and free almost none, so frequent collections only cost time.
    gc.set_threshold(200_000)
    # Looking for plug-ins reads the metadata of every installed package.
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "__all__")
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A name with a letter that the locale lacks must not end the command.
        sys.stdout.reconfigure(errors="backslashreplace")
    # Handlers run last to first, so this one follows those of every library.
    statuses: list[int] = []
    atexit.register(_leave_at_once, statuses)
    try:
        from steptime.cli.main import run
    except KeyboardInterrupt:
        sys.exit(130)
    statuses.append(run(sys.argv[1:]))
    sys.exit(statuses[0])


def _leave_at_once(statuses: list[int]) -> None:
    """Freeing every module would take a tenth of a short command. A command that crashed has no status."""
    if statuses:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(statuses[0])


if __name__ == "__main__":
    main()
