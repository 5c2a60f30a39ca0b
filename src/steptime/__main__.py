"""The `steptime` command, which `python -m steptime` also runs."""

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
    try:
        from steptime.cli.main import run
    except KeyboardInterrupt:
        sys.exit(130)
    status = run(sys.argv[1:])
    # Skipping the last collection saves a tenth of a short command, but Triton would report its objects as leaks.
    if "triton" not in sys.modules:
        gc.freeze()
    sys.exit(status)


if __name__ == "__main__":
    main()
