"""Overwrite rules, write errors, and the escaping of user-supplied text."""

import csv
import errno
import os
import re
import resource
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

from depth_completion_ros.errors import InputError
from depth_completion_ros.io.atomic_files import append_atomically
from depth_completion_ros.io.depth_png import write_depth_png
from depth_completion_ros.io.image_files import write_rgb
from depth_completion_ros.io.output import lock_directory
from depth_completion_ros.io.video_file import VideoFile
from depth_completion_ros.io.yaml_files import read_text
from depth_completion_ros.utils.text import escape_control_characters, escape_csv_cell

CLASSICAL = ("--model", "classical", "--device", "cpu")
RUN_OPTIONS = (*CLASSICAL, "--output-scale", 0.25)


def read_file_contents(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@contextmanager
def limit_file_size(max_bytes):
    """Make writes beyond `max_bytes` fail, to simulate a full disk without root. Yields the error text."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, limits[1]))
    try:
        yield os.strerror(errno.EFBIG)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


@pytest.mark.parametrize("name", ["sparse/0000000007.png", "depth/0000000000.png", "frames.csv"])
@pytest.mark.parametrize("command", ["run", "label"])
def test_overwrite_keeps_files_missing_from_manifest(cli, street_bag, tmp_path, command, name):
    file = tmp_path / "out" / (name if command == "run" else "groundtruth/0000000000.png")
    file.parent.mkdir(parents=True)
    file.write_text("user data")
    result = cli(command, street_bag(frames=1), "--out", tmp_path / "out", "--overwrite", code=1)
    assert f"`{command}` did not write it" in result.error
    assert read_file_contents(tmp_path / "out") == {file: b"user data"}


def test_overwrite_rejects_frame_added_by_user(cli, street_bag, tmp_path):
    run = ("run", street_bag(frames=1), "--out", tmp_path / "out", "--overwrite", *RUN_OPTIONS)
    cli(*run)
    (tmp_path / "out/depth/0000000009.png").write_text("user data")
    assert "0000000009.png" in cli(*run, code=1).error


def test_overwrite_rejects_directory_without_manifest(cli, street_bag, tmp_path):
    bag = street_bag(frames=2)
    out = tmp_path / "out"
    cli("run", bag, "--out", out, "--video", "--bag", "--save-sparse", *RUN_OPTIONS)
    assert "did not write" in cli("label", bag, "--out", out, "--overwrite", code=1).error
    cli("run", bag, "--out", out, "--overwrite", *RUN_OPTIONS)
    assert not (out / "sparse").exists() and (out / "preview.mp4").exists()
    cli("run", bag, "--out", out, "--overwrite", "--video", "--bag", "--storage", "mcap", *RUN_OPTIONS)
    assert sorted(path.name for path in (out / "bag").iterdir()) == ["bag.mcap", "metadata.yaml"]

    shutil.rmtree(out / ".depth-completion")
    expected_contents = read_file_contents(out)
    assert "did not write" in cli("run", bag, "--out", out, "--overwrite", *RUN_OPTIONS, code=1).error
    assert read_file_contents(out) == expected_contents


def test_commands_reject_locked_directory(cli, street_bag, tmp_path):
    bag = street_bag(frames=1)
    out = tmp_path / "new" / "out"
    with lock_directory(out):
        assert "another command" in cli("run", bag, "--out", out, "--overwrite", *RUN_OPTIONS, code=1).error
        assert "another command" in cli("label", bag, "--out", out, code=1).error
        assert "another command" in cli("evaluate", tmp_path, "--report", out, code=1).error
    assert not out.parent.exists()


@pytest.fixture
def image_and_sparse_files(tmp_path):
    files = tmp_path / "depth_preview.jpg", tmp_path / "sparse.png"
    write_rgb(files[0], np.zeros((64, 96, 3), np.uint8))
    write_depth_png(files[1], np.full((64, 96), 5.0))
    return files


def test_complete_rejects_output_that_is_an_input(cli, image_and_sparse_files, tmp_path):
    (tmp_path / "link.png").hardlink_to(tmp_path / "sparse.png")
    expected_contents = read_file_contents(tmp_path)
    for name in ("depth.png", "sparse.png", "link.png"):
        result = cli("complete", *image_and_sparse_files, "--out", tmp_path / name, "--overwrite", code=1)
        assert "is an input" in result.error
    assert read_file_contents(tmp_path) == expected_contents


def test_complete_on_full_disk_reports_path_and_keeps_earlier_file(cli, image_and_sparse_files, tmp_path):
    complete = ("complete", *image_and_sparse_files, "--out", tmp_path / "d.npy", "--overwrite", *CLASSICAL)
    cli(*complete)
    expected_contents = read_file_contents(tmp_path)
    with limit_file_size(5000) as expected_cause:
        assert cli(*complete, code=1).err == f"error: {tmp_path / 'd.npy'}: {expected_cause}\n"
    assert read_file_contents(tmp_path) == expected_contents


@pytest.mark.parametrize("name", ["out.npy", "out.png"])
def test_complete_process_on_full_disk_exits_with_one_line(cli, image_and_sparse_files, tmp_path, name):
    arguments = ["complete", *image_and_sparse_files, "--out", tmp_path / name, *CLASSICAL]
    cli(*arguments, "--out", tmp_path / "warm_up.png")  # fills Numba's cache while files can be written
    with limit_file_size(60) as expected_cause:
        result = subprocess.run(
            [sys.executable, "-Bm", "depth_completion_ros", *arguments], capture_output=True, text=True
        )
    assert (result.returncode, result.stderr) == (1, f"error: {tmp_path / name}: {expected_cause}\n")


def test_run_process_with_unwritable_video_reports_one_error_line(cli, street_bag, tmp_path):
    arguments = [
        "run",
        street_bag(frames=21),
        "--out",
        tmp_path / "out",
        "--video",
        "--no-previews",
        *CLASSICAL,
    ]
    cli(*arguments, "--out", tmp_path / "warm_up")  # fills Numba's cache while files can be written
    with limit_file_size(150_000):
        result = subprocess.run(
            [sys.executable, "-Bm", "depth_completion_ros", *arguments], capture_output=True, text=True
        )
    assert result.returncode == 1 and "FFmpeg" not in result.stderr and "moov" not in result.stderr
    assert result.stderr.splitlines()[-1].startswith(f"error: {tmp_path / 'out/preview.mp4'}: ")
    assert not (tmp_path / "out/preview.mp4").exists()


@pytest.mark.parametrize("max_bytes", [0, 100_000], ids=["first write", "after some frames"])
def test_overwrite_on_full_disk_keeps_earlier_output(cli, street_bag, tmp_path, max_bytes):
    out = tmp_path / "out"
    run = ("run", street_bag(frames=3), "--out", out, "--overwrite", "--bag", *CLASSICAL)
    cli(*run, "--output-scale", 0.25)
    expected_contents = read_file_contents(out)
    with limit_file_size(max_bytes) as expected_cause:
        assert re.match(
            rf"error: {out}/.*: ({expected_cause}|disk I/O error)", cli(*run, "--save-sparse", code=1).error
        )
    assert read_file_contents(out) == expected_contents
    cli(*run, "--output-scale", 0.5)
    assert (
        read_file_contents(out).keys() == expected_contents.keys()
        and read_file_contents(out) != expected_contents
    )


@pytest.mark.parametrize("storage", ["sqlite3", "mcap"])
@pytest.mark.parametrize("max_bytes", [100, 200_000])
def test_convert_on_full_disk_removes_partial_bag(cli, street_bag, tmp_path, storage, max_bytes):
    bag = street_bag(frames=2)
    out = tmp_path / "copy"
    with limit_file_size(max_bytes) as expected_cause:
        error_text = cli("convert", bag, out, "--storage", storage, code=1).err
    # SQLite reports its own message in place of the errno.
    assert error_text == f"error: {out}: {'disk I/O error' if storage == 'sqlite3' else expected_cause}\n"
    assert not out.exists()


def test_video_and_append_on_full_disk_are_rolled_back(tmp_path):
    noise = np.random.default_rng(0).integers(0, 255, (8, 64, 64, 3), np.uint8)
    with limit_file_size(3000) as expected_cause:
        video = VideoFile(tmp_path / "video.mp4", 10, noise[0].shape)
        for image in noise:
            video.write_frame(image)
        with pytest.raises(OSError, match="cannot finalize the video"):
            video.close()
        append_atomically(tmp_path / "rows", bytes(2000))
        with pytest.raises(OSError, match=expected_cause):
            append_atomically(tmp_path / "rows", bytes(2000))
    assert read_file_contents(tmp_path) == {tmp_path / "rows": bytes(2000)}


def test_read_text_rejects_non_file_without_blocking(tmp_path):
    for path in ("~nobody_at_all/front.yaml", "/dev/zero", "a\0b", "x" * 5000, tmp_path):
        with pytest.raises(InputError, match="Cannot read"):
            read_text(path)
    os.mkfifo(tmp_path / "pipe")
    assert read_text(tmp_path / "pipe") == ""


def test_run_escapes_frame_ids_and_paths(cli, street_bag, tmp_path):
    def set_frame_id(index, messages):
        messages["/tf_static"].transforms[0].child_frame_id = name
        for topic in ("/camera/camera_info", "/camera/image_raw"):
            messages[topic].header.frame_id = name

    name = '=1+1,"\x1b[2J\nforged'
    result = cli("run", street_bag(set_frame_id, frames=1), "--out", tmp_path / "\x1b[2J", *RUN_OPTIONS)
    (row,) = csv.DictReader((tmp_path / "\x1b[2J/frames.csv").read_text().splitlines())
    assert row["frame_id"] == "'=1+1,\"\\x1b[2J\\nforged"
    assert "\x1b" not in result.out + result.err and "\\x1b[2J" in result.out
    assert escape_csv_cell("caméra_前") == escape_control_characters("caméra_前") == "caméra_前"


def test_make_demo_passes_paths_verbatim(tmp_path):
    command = tmp_path / "depth-completion"
    command.write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    command.chmod(0o755)
    data, out = "a$1 $(shell touch ran) 'b'.bag", '`c` "$HOME"'
    make = ["make", "-sf", Path(__file__).parents[2] / "Makefile", "-o", "venv", "demo", "BIN=."]
    actual = subprocess.check_output([*make, f"DATA={data}", f"OUT={out}"], cwd=tmp_path, text=True)
    assert actual.splitlines() == ["demo", data, "--out", out] and not (tmp_path / "ran").exists()
