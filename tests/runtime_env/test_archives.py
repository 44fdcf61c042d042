import io
import os
import zipfile

import pytest

from aliquot._runtime_env import archives
from aliquot._runtime_env.archives import Source


def project(tmp_path, *names):
    for name in names:
        path = tmp_path / "project" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(os.fsencode(name))
    return tmp_path / "project"


def shipped(source):
    return {os.fsdecode(name).removeprefix("project/") for name, *_ in archives.list_files(source)}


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


@pytest.mark.parametrize(
    ("patterns", "kept"),
    [
        ("[^a].txt", {"a.txt", "#c", "*", "sub/a.txt"}),
        ("\\#c\n\\*", {"a.txt", "b.txt", "sub/a.txt"}),
        ("!\n/a.txt", {"b.txt", "#c", "*", "sub/a.txt"}),
    ],
)
def test_patterns_mean_what_they_mean_to_git(tmp_path, patterns, kept):
    root = project(tmp_path, "a.txt", "b.txt", "#c", "*", "sub/a.txt")
    (root / ".rayignore").write_text(patterns)
    assert shipped(Source(str(root))) == kept | {".rayignore"}


def test_an_inner_ignore_file_overrides_an_outer_one_and_excludes_override_both(tmp_path):
    root = project(tmp_path, "a.csv", "b.tmp", "sub/a.csv", "sub/b.tmp", "sub/c.csv")
    (root / ".gitignore").write_text("*.csv")
    (root / "sub/.gitignore").write_text("!*.csv\n*.tmp")
    assert shipped(Source(str(root), excludes=(".gitignore", "c.csv"))) == {"b.tmp", "sub/a.csv"}


def test_a_zip_file_cannot_write_outside_its_folder(tmp_path):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as zipped:
        zipped.writestr("../beside.txt", "")
    with pytest.raises(ValueError, match="outside its folder"):
        archives.unpack(file, str(tmp_path / "copy"))
    assert not (tmp_path / "beside.txt").exists()


def test_a_copy_keeps_odd_names_and_executable_bits_and_skips_link_loops(tmp_path):
    root = project(tmp_path, "run.sh", "données/é b.txt", os.fsdecode(b"\xff.txt"))
    (root / "run.sh").chmod(0o755)
    (root / "loop").symlink_to(root)
    (root / "dangling").symlink_to("nowhere")
    os.mkfifo(root / "pipe")
    (root / "empty").mkdir()
    copy = f"{tmp_path}/copy/project"

    archives.pack(Source(str(root)), file := io.BytesIO())
    archives.unpack(file, copy)

    assert shipped(Source(copy)) == {"run.sh", "données/é b.txt", os.fsdecode(b"\xff.txt")}
    assert os.access(f"{copy}/run.sh", os.X_OK)
    assert os.path.isdir(f"{copy}/empty")


def test_files_count_as_here_only_while_they_are_the_same(tmp_path):
    source = Source(str(project(tmp_path, "a.py")))
    manifest = archives.list_files(source)
    assert archives.is_here(source, manifest)
    (tmp_path / "project" / "a.py").write_text("written to since")
    assert archives.is_here(source, manifest)
    (project(tmp_path, "another version") / "another version").replace(tmp_path / "project" / "a.py")
    assert not archives.is_here(source, manifest)


def test_a_folder_past_the_limit_is_refused_with_the_way_out(tmp_path):
    os.truncate(project(tmp_path, "weights") / "weights", archives.MAX_BYTES + 1)
    with pytest.raises(archives.TooLarge, match="excludes"):
        archives.list_files(Source(str(tmp_path / "project")))
