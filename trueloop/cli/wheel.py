"""The running trueloop as a wheel. It is zipped here, since a user has no build backend at hand, nor the source."""

import base64
import hashlib
import io
import tomllib
import zipfile
from pathlib import Path

from trueloop.config.plugins import PACKAGE, TEMPLATE

TAG = "py3-none-any"


def build() -> tuple[str, bytes]:
    """The file's name and its bytes, which are the same from a checkout and from any install of it."""
    pyproject = tomllib.loads((TEMPLATE / "pyproject.toml").read_text(encoding="utf-8"))
    files = package_files()
    for source, target in pyproject["tool"]["hatch"]["build"]["targets"]["wheel"]["force-include"].items():
        files |= files_at(TEMPLATE / source, target)
    stem = f"trueloop-{pyproject['project']['version']}"
    files |= {f"{stem}.dist-info/{name}": text.encode() for name, text in dist_info(pyproject["project"]).items()}
    record = [f"{name},sha256={hash_of(content)},{len(content)}\n" for name, content in files.items()]
    files[f"{stem}.dist-info/RECORD"] = "".join([*record, f"{stem}.dist-info/RECORD,,\n"]).encode()
    zipped = io.BytesIO()
    with zipfile.ZipFile(zipped, "w") as archive:
        for name, content in files.items():
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)  # a ZipInfo has a fixed date
    return f"{stem}-{TAG}.whl", zipped.getvalue()


def package_files() -> dict[str, bytes]:
    files = files_at(PACKAGE, "trueloop", suffixes=(".py", ".json", ".txt"))
    return {name: content for name, content in files.items() if not name.startswith("trueloop/template/")}


def files_at(source: Path, target: str, suffixes: tuple[str, ...] = (".py",)) -> dict[str, bytes]:
    """One file, or those of a folder, by their names under `target`."""
    paths = [path for path in sorted(source.rglob("*")) if path.suffix in suffixes] if source.is_dir() else [source]
    return {Path(target, path.relative_to(source)).as_posix(): path.read_bytes() for path in paths}


def dist_info(project: dict) -> dict[str, str]:
    metadata = ["Metadata-Version: 2.1", "Name: trueloop", f"Version: {project['version']}"]
    metadata.append(f"Requires-Python: {project['requires-python']}")
    metadata += [f"Requires-Dist: {package}" for package in project["dependencies"]]
    for extra, packages in project["optional-dependencies"].items():
        metadata.append(f"Provides-Extra: {extra}")
        metadata += [f"Requires-Dist: {package}; extra == '{extra}'" for package in packages]
    return {
        "METADATA": "\n".join(metadata) + "\n",
        "WHEEL": f"Wheel-Version: 1.0\nGenerator: trueloop\nRoot-Is-Purelib: true\nTag: {TAG}\n",
        "entry_points.txt": f"[console_scripts]\ntrueloop = {project['scripts']['trueloop']}\n",
    }


def hash_of(content: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(content).digest()).decode().rstrip("=")
