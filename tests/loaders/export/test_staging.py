"""An output folder appears whole or not at all, and replaces only what it was told to."""

import subprocess
import sys

import pytest

from fp8_loaders.export.staging import ExportError, staged_folder

WRITE_AND_WAIT = """
import pathlib, sys
from fp8_loaders.export.staging import staged_folder
with staged_folder(pathlib.Path(sys.argv[1]), overwrite=True) as folder:
    (folder / "half.safetensors").write_text("half")
    print("written", flush=True)
    sys.stdin.read()
"""


def fill(folder, mark):
    folder.mkdir(exist_ok=True)
    for name in ("config.json", f"{mark}.safetensors"):
        (folder / name).write_text(mark)
    return folder


def write(target, mark="new", **options):
    with staged_folder(target, **options) as folder:
        fill(folder, mark)


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def test_the_folder_appears_only_at_the_end(tmp_path):
    target = tmp_path / "deep" / "out"
    with staged_folder(target) as folder:
        fill(folder, "new")
        assert not target.exists()

    assert names(target) == ["config.json", "new.safetensors"] and names(target.parent) == ["out"]


def test_an_empty_folder_or_a_link_to_one_is_filled(tmp_path):
    (tmp_path / "real").mkdir()
    (tmp_path / "link").symlink_to(tmp_path / "real")

    write(tmp_path / "link")

    assert (tmp_path / "link").is_symlink() and names(tmp_path / "real") == ["config.json", "new.safetensors"]


def test_a_checkpoint_is_replaced_only_when_asked_and_then_entirely(tmp_path):
    target = fill(tmp_path / "out", "old")
    with pytest.raises(ExportError, match="--overwrite"):
        write(target)
    assert names(target) == ["config.json", "old.safetensors"]

    write(target, overwrite=True)

    assert names(target) == ["config.json", "new.safetensors"] and names(tmp_path) == ["out"]


def test_an_interruption_keeps_the_old_checkpoint(tmp_path):
    target = fill(tmp_path / "out", "old")

    with pytest.raises(KeyboardInterrupt), staged_folder(target, overwrite=True) as folder:
        fill(folder, "new")
        raise KeyboardInterrupt

    assert names(target) == ["config.json", "old.safetensors"] and names(tmp_path) == ["out"]


def test_what_appears_meanwhile_is_not_replaced(tmp_path):
    with pytest.raises(ExportError, match="already holds"), staged_folder(tmp_path / "out") as folder:
        fill(folder, "new")
        fill(tmp_path / "out", "other")

    assert names(tmp_path / "out") == ["config.json", "other.safetensors"]


def test_overwrite_spares_all_but_plain_checkpoints(tmp_path, monkeypatch):
    project, nested, source, working = (fill(tmp_path / name, "old") for name in "abcd")
    (project / "old.safetensors").rename(project / "thesis.tex")
    (nested / "runs").mkdir()
    monkeypatch.chdir(working)
    before = sorted(tmp_path.rglob("*"))

    for target, cause in (
        (project, "other things"),
        (nested, "other things"),
        (source, "input"),
        (working, "working folder"),
        (project / "thesis.tex", "is a file"),
        (project / "thesis.tex" / "out", "cannot be written"),
    ):
        with pytest.raises(ExportError, match=cause):
            write(target, overwrite=True, inputs=[source])

    assert sorted(tmp_path.rglob("*")) == before


def test_a_running_writer_is_respected_and_a_killed_one_cleared_away(tmp_path):
    target = fill(tmp_path / "out", "old")
    arguments = [sys.executable, "-c", WRITE_AND_WAIT, target]
    with subprocess.Popen(arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as writer:
        assert writer.stdout.readline() == "written\n"
        with pytest.raises(ExportError, match="Another run"):
            write(target, overwrite=True)
        writer.kill()
    assert names(target) == ["config.json", "old.safetensors"] and list(tmp_path.rglob("half.safetensors"))

    write(target, overwrite=True)

    assert names(target) == ["config.json", "new.safetensors"] and names(tmp_path) == ["out"]


@pytest.mark.parametrize("link", ["config.json", "additional_chat_templates/tools.jinja"])
@pytest.mark.parametrize("only_passes_through", [False, True])
def test_a_folder_that_the_input_links_into_is_never_replaced(tmp_path, link, only_passes_through):
    out = fill(tmp_path / "out", "old")
    if only_passes_through:
        (out / "config.json").symlink_to((out / "config.json").rename(tmp_path / "blob"))
    (tmp_path / "hop").symlink_to(out / "config.json")
    (tmp_path / "in" / link).parent.mkdir(parents=True)
    (tmp_path / "in" / link).symlink_to(tmp_path / "hop")

    with pytest.raises(ExportError, match="what it links to"):
        write(out, overwrite=True, inputs=[tmp_path / "in"])
    assert (tmp_path / "in" / link).read_text() == "old"


def test_a_folder_inside_the_input_that_links_to_it_may_be_replaced(tmp_path):
    source = fill(tmp_path / "in", "source")
    (fill(source / "out", "old") / "LICENSE").symlink_to(source / "config.json")

    write(source / "out", overwrite=True, inputs=[source])

    assert names(source / "out") == ["config.json", "new.safetensors"] and (source / "config.json").exists()


def test_an_input_left_in_a_killed_runs_workspace_is_not_cleared_away(tmp_path):
    (tmp_path / ".out.partial").mkdir()
    source = fill(tmp_path / ".out.partial/old", "old")

    with pytest.raises(ExportError, match="holds this run's input"):
        write(tmp_path / "out", inputs=[source])
    assert names(source) == ["config.json", "old.safetensors"]
