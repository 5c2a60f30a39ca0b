"""Keeps a dry run's writes away from the user's files.

What the script writes through Python goes to a scratch folder, where it can read it back. What it deletes stays.
This guards against accidents. It is no sandbox: other programs, and libraries' own native code, write as usual.
"""

import builtins
import io
import os
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

from steptime.dryrun.patching import Function, PatchOnImport, wrap

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
# Each audited event that changes a file, with the places of its paths among its arguments.
_CHANGES = {"os.remove": (0,), "os.rmdir": (0,), "os.rename": (0, 1), "os.truncate": (0,), "os.link": (0, 1)}


class Overlay:
    def __init__(self, scratch: Path) -> None:
        self._root = str(scratch.resolve() / "written")
        cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
        hub_home = Path(os.environ.get("HF_HOME") or cache / "huggingface").expanduser()
        # Tokenizers and data sets are still downloaded to their caches.
        caches = [hub_home / name for name in ("hub", "datasets", "xet", "modules")]
        caches += [Path(path) for name in ("HF_HUB_CACHE", "HF_DATASETS_CACHE") if (path := os.environ.get(name))]
        self._open_to_writes = tuple(f"{path.resolve()}/" for path in (scratch, Path("/dev"), Path("/proc"), *caches))
        self._stat, self._mkdir = os.stat, os.mkdir
        self._resolving = False
        os.environ["TMPDIR"] = tempfile.tempdir = str(scratch)

    def install(self) -> None:
        sys.dont_write_bytecode = True
        wrap(builtins, "open", self._open)
        io.open = builtins.open
        wrap(os, "open", self._open_descriptor)
        for name in ("stat", "lstat", "listdir", "scandir"):
            wrap(os, name, self._look)
        wrap(os, "mkdir", self._make_folder)
        for name in ("remove", "unlink", "rmdir", "chmod", "utime"):
            wrap(os, name, self._change)
        wrap(shutil, "rmtree", self._change)
        for name in ("rename", "replace"):
            wrap(os, name, self._rename)
        wrap(os, "symlink", self._link)
        # `datasets` writes a table through Python, and then maps it from native code.
        PatchOnImport({"pyarrow": lambda module: wrap(module, "memory_map", self._map)}).install()
        sys.addaudithook(self._refuse_other_changes)

    def _shadow(self, path: Any) -> str | None:
        """Where a protected path's stand-in lies, or None if the path may be written itself."""
        if self._resolving or isinstance(path, int) or path is None:
            return None
        self._resolving = True
        try:
            whole = os.path.realpath(os.fsdecode(path))
        finally:
            self._resolving = False
        if f"{whole}/".startswith(self._open_to_writes) or os.fsdecode(path).startswith("/dev/"):
            return None
        return self._root + whole

    def _exists(self, path: Any) -> bool:
        try:
            self._stat(path)
        except (OSError, ValueError):
            return False
        return True

    def _for_reading(self, path: Any) -> Any:
        """A folder that exists is read itself, so that the user's files in it still show."""
        shadow = self._shadow(path) if self._exists(self._root) else None
        if shadow and self._exists(shadow) and not (self._exists(path) and Path(shadow).is_dir()):
            return shadow
        return path

    def for_writing(self, path: Any) -> Any:
        shadow = self._shadow(path)
        if shadow:
            Path(shadow).parent.mkdir(parents=True, exist_ok=True)
        return shadow or path

    def _open(self, open_file: Function, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if not set(mode) & set("wax+"):
            return open_file(self._for_reading(file), mode, *args, **kwargs)
        target = self.for_writing(file)
        if "r" in mode and not self._exists(target):
            # Reading the user's file is what r+ is mostly for, as in numpy.memmap.
            shutil.copyfile(file, target)
        return open_file(target, mode, *args, **kwargs)

    def _open_descriptor(self, open_file: Function, path: Any, flags: int, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("dir_fd") is None:
            path = self.for_writing(path) if flags & _WRITING else self._for_reading(path)
        return open_file(path, flags, *args, **kwargs)

    def _look(self, look: Function, path: Any = ".", **kwargs: Any) -> Any:
        return look(self._for_reading(path) if kwargs.get("dir_fd") is None else path, **kwargs)

    def _map(self, memory_map: Function, path: Any, *args: Any, **kwargs: Any) -> Any:
        return memory_map(self._for_reading(path), *args, **kwargs)

    def _make_folder(self, mkdir: Function, path: Any, *args: Any, **kwargs: Any) -> Any:
        inside = f"{Path(os.fsdecode(path)).resolve()}/"
        holds_cache = any(folder.startswith(inside) for folder in self._open_to_writes)
        return mkdir(path if holds_cache or self._exists(path) else self.for_writing(path), *args, **kwargs)

    def _change(self, change: Function, path: Any, *args: Any, **kwargs: Any) -> None:
        # rmtree names each file relative to its folder, and has by then been let into that folder.
        shadow = self._shadow(path) if kwargs.get("dir_fd") is None else None
        if not shadow or self._exists(shadow):
            change(shadow or path, *args, **kwargs)

    def _rename(self, rename: Function, source: Any, target: Any, **kwargs: Any) -> None:
        shadow = self._shadow(source)
        if not shadow or self._exists(shadow):
            rename(shadow or source, self.for_writing(target), **kwargs)

    def _link(self, link: Function, source: Any, target: Any, *args: Any, **kwargs: Any) -> None:
        link(source, self.for_writing(target), *args, **kwargs)

    def _refuse_other_changes(self, event: str, args: tuple[Any, ...]) -> None:
        """Stops a change that went round the functions above, such as by a name imported earlier."""
        if event == "open":
            paths = [args[0]] if args[2] & _WRITING else []
        elif event in _CHANGES and not (event in ("os.remove", "os.rmdir") and args[1] not in (None, -1)):
            paths = [args[place] for place in _CHANGES[event]]
        else:
            return
        for path in paths:
            if self._shadow(path):
                raise PermissionError(f"a dry run may not change {os.fsdecode(path)}")
