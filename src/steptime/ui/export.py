"""Writes the page as a static site that runs steptime in the browser, under Pyodide, and needs no other host."""

import json
import shutil
import subprocess
import sys
import tarfile
from collections.abc import Callable, Iterator
from importlib.metadata import distribution
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from zipfile import ZIP_DEFLATED, ZipFile

import yaml

from steptime.spec.device import all_devices
from steptime.spec.errors import SteptimeError
from steptime.ui.site import page_files

PYODIDE = "pyodide@314.0.8"
# Compiled wheels must be built for that release's Python and ABI. numpy has no earlier wheel for it on PyPI.
_WHEEL_TAGS = ("--python-version", "3.14", "--implementation", "cp", "--platform", "pyemscripten_2026_0_wasm32")
_WHEELS = ("numpy==2.6.0", "pydantic==2.14.4", "beautifulsoup4==4.15.0", "tomli==2.5.0")
_RUNTIME_SCRIPTS = ("pyodide.mjs", "pyodide.asm.mjs")
_RUNTIME_DATA = ("pyodide.asm.wasm", "python_stdlib.zip", "pyodide-lock.json")
_PACKAGES = "packages.zip"
_NOTICE = f"""\
This site holds {PYODIDE} (https://github.com/pyodide/pyodide), unchanged, under the Mozilla Public License 2.0.
Pyodide holds CPython, under the Python Software Foundation License.
{_PACKAGES} holds steptime, under the Apache License 2.0, and its dependencies, each with its licence.
"""
_PACKAGE = Path(__file__).parents[1]


class RegistryError(SteptimeError):
    """npm or pip is missing, or could not fetch a part of the site."""


def export_site(folder: Path, on_progress: Callable[[str], object]) -> int:
    """Write the site into `folder`, which must be new or empty. Returns its size in bytes."""
    _require_empty(folder)
    with TemporaryDirectory(prefix="steptime-") as temporary:
        scratch = Path(temporary)
        on_progress(f"Fetching {PYODIDE} with npm")
        files = _fetch_runtime(scratch)
        on_progress(f"Fetching {', '.join(_WHEELS)} with pip")
        files[_PACKAGES] = _bundle(_fetch_wheels(scratch), scratch / _PACKAGES)
    # The page shows its progress against these.
    files["sizes.json"] = json.dumps({name: len(files[name]) for name in (*_RUNTIME_DATA, _PACKAGES)}).encode()
    files |= page_files("exported", all_devices()) | {"NOTICE.txt": _NOTICE.encode()}
    _write_all(folder, files)
    return sum(map(len, files.values()))


def _require_empty(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise SteptimeError(f"{folder} exists and is not an empty folder; name a new one, or empty it yourself")


def _write_all(folder: Path, files: dict[str, bytes]) -> None:
    """Overwrites nothing, and leaves no half of a site behind."""
    folder.mkdir(parents=True, exist_ok=True)
    written = []
    try:
        for name, content in files.items():
            with (folder / name).open("xb") as file:
                written.append(folder / name)
                file.write(content)
    except BaseException:
        for path in written:
            path.unlink()
        raise


def _fetch_runtime(scratch: Path) -> dict[str, bytes]:
    if not (npm := shutil.which("npm")):
        raise RegistryError("the export fetches Pyodide with npm, which is not on PATH; install Node.js")
    _fetch("npm", [npm, "pack", PYODIDE, "--ignore-scripts", "--fetch-retries=1", "--pack-destination", str(scratch)])
    files = {}
    with tarfile.open(next(scratch.glob("*.tgz"))) as archive:
        for name in (*_RUNTIME_SCRIPTS, *_RUNTIME_DATA):
            member = archive.extractfile(f"package/{name}")
            assert member
            files[name] = member.read()
    return files


def _fetch_wheels(scratch: Path) -> list[Path]:
    options = ("--quiet", "--only-binary", ":all:", "--retries", "1", "--dest", str(scratch))
    _fetch("pip", [sys.executable, "-P", "-m", "pip", "download", *options, *_WHEEL_TAGS, *_WHEELS])
    return sorted(scratch.glob("*.whl"))


def _fetch(tool: str, command: list[str]) -> None:
    """The registries are those that the user's own npm and pip are set up for."""
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    if done.returncode:
        error = RegistryError(f"{tool} could not fetch the site's runtime, and nothing was written. It said:")
        error.add_note("\n".join(done.stderr.strip().splitlines()[-12:]))
        raise error


def _bundle(wheels: list[Path], path: Path) -> bytes:
    """One archive of all that the browser imports."""
    with ZipFile(path, "w", ZIP_DEFLATED) as bundle:
        for wheel in wheels:
            with ZipFile(wheel) as archive:
                for name in archive.namelist():
                    if "tests" not in PurePosixPath(name).parts and not name.endswith((".pyi", ".h", ".a")):
                        bundle.writestr(name, archive.read(name))
        for name, file in _installed_files():
            bundle.writestr(name, file.read_bytes())
    return path.read_bytes()


def _installed_files() -> Iterator[tuple[str, Path]]:
    """steptime itself, and PyYAML, which has no wheel for Pyodide on PyPI but runs without its compiled part."""
    for file in sorted(_PACKAGE.rglob("*")):
        if file.is_file() and file.suffix != ".pyc":
            yield file.relative_to(_PACKAGE.parent).as_posix(), file
    for file in sorted(Path(yaml.__file__).parent.glob("*.py")):
        yield f"yaml/{file.name}", file
    for listed in distribution("PyYAML").files or ():
        if listed.name == "LICENSE":
            yield "yaml/LICENSE", Path(listed.locate())
