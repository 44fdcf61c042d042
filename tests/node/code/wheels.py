"""Packages to install, made on the spot."""

import zipfile


def wheel(folder, name, version="1.0", requires=(), source=None):
    path, info = folder / f"{name}-{version}-py3-none-any.whl", f"{name}-{version}.dist-info"
    headers = [f"Name: {name}", f"Version: {version}", *(f"Requires-Dist: {each}" for each in requires)]
    files = {
        f"{name}.py": source or f"__version__ = {version!r}",
        f"{info}/METADATA": "\n".join(["Metadata-Version: 2.1", *headers, ""]),
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    files[f"{info}/RECORD"] = "".join(f"{file},,\n" for file in files)
    with zipfile.ZipFile(path, "w") as zipped:
        for file, text in files.items():
            zipped.writestr(file, text)
    return str(path)


def endless_build(folder):
    """A project whose build writes its pid to `folder/pid`, and never ends."""
    (folder / "pyproject.toml").write_text(
        "[build-system]\nrequires = []\nbuild-backend = 'backend'\nbackend-path = ['.']"
    )
    (folder / "backend.py").write_text(
        "import os, time\nprint(os.getpid(), file=open('new', 'w'), flush=True)\n"
        "os.rename('new', 'pid')\ntime.sleep(600)"
    )
    return str(folder)
