import os

import pytest

from aliquot._node.code import packages
from aliquot._node.code.packages import Source
from aliquot.exceptions import RuntimeEnvSetupError


def project(tmp_path, *names):
    for name in names:
        path = tmp_path / "project" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(os.fsencode(name))
    return tmp_path / "project"


def shipped(source):
    return {os.fsdecode(name).removeprefix("project/") for name, *_ in packages.list_files(source)}


def test_beside_a_script_only_modules_and_packages_are_shipped(tmp_path):
    code = {"main.py", "utils/io.py", "model/__init__.py", "model/configs/small.yaml"}
    rest = {
        "notes.txt",
        ".env",
        "data/train.csv",
        "venv/pyvenv.cfg",
        "venv/site.py",
        "model/__pycache__/a.pyc",
    }
    assert shipped(Source(str(project(tmp_path, *code, *rest)), modules_only=True)) == code


def test_a_working_dir_leaves_out_what_is_ignored_or_excluded(tmp_path):
    kept = {"a.py", "keep.log", "src/data/b.py", "logs"}
    root = project(tmp_path, *kept, "a.log", "src/b.log", "data/x", "src/logs/y", ".git/HEAD", "deep/er/z.pt")
    (root / ".gitignore").write_text("\ufeff*.log\r\n!keep.log\r\n# a.py\r\nlogs/\r\n")
    assert shipped(Source(str(root), excludes=("/data", "deep/**/*.pt"))) == kept | {".gitignore"}


def test_a_copy_keeps_odd_names_and_executable_bits_and_skips_link_loops(tmp_path):
    root = project(tmp_path, "run.sh", "données/é b.txt", os.fsdecode(b"\xff.txt"))
    (root / "run.sh").chmod(0o755)
    (root / "loop").symlink_to(root)
    (root / "dangling").symlink_to("nowhere")
    os.mkfifo(root / "pipe")
    source = Source(str(root))

    copy = packages.unpack(source, packages.pack(source), str(tmp_path / "copy"))

    assert shipped(Source(copy)) == {"run.sh", "données/é b.txt", os.fsdecode(b"\xff.txt")}
    assert os.access(f"{copy}/run.sh", os.X_OK)


def test_files_count_as_here_only_while_they_are_the_same(tmp_path):
    source = Source(str(project(tmp_path, "a.py")))
    manifest = packages.list_files(source)
    assert packages.is_here(source, manifest)
    (tmp_path / "project" / "a.py").write_text("written to since")
    assert packages.is_here(source, manifest)
    (project(tmp_path, "another version") / "another version").replace(tmp_path / "project" / "a.py")
    assert not packages.is_here(source, manifest)


def test_a_folder_past_the_limit_is_refused_with_the_way_out(tmp_path):
    os.truncate(project(tmp_path, "weights") / "weights", packages.MAX_BYTES + 1)
    with pytest.raises(RuntimeEnvSetupError, match="excludes"):
        packages.list_files(Source(str(tmp_path / "project")))
