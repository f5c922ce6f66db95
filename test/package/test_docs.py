"""The documentation's links resolve, and its calibration file works."""

import re
from pathlib import Path

import cv2
import numpy as np
import pytest

from depth_completion_ros.cli.main import main

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def read_prose(page):
    """Return the Markdown of `page` without its fenced code blocks."""
    return re.sub(r"(?s)```.*?```", "", page.read_text(encoding="utf-8"))


def list_anchors(page):
    """Return the anchors that GitHub generates for the headings of `page`."""
    headings = re.findall(r"(?m)^#+ (.+)", read_prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_and_anchors_resolve(page):
    broken_links = []
    for link in re.findall(r"\]\((?!https?://)([^)]+)\)", read_prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in list_anchors(target)):
            broken_links.append(link)
    assert broken_links == []


def test_run_projects_points_with_documented_calibration_file(tmp_path):
    page_text = (ROOT / "docs" / "calibration.md").read_text(encoding="utf-8")
    (calibration,) = re.findall(r"(?s)```yaml\n(# calibration\.yaml\n.*?)```", page_text)
    calibration_path = tmp_path / "calibration.yaml"
    calibration_path.write_text(calibration)
    source = tmp_path / "frames"
    source.mkdir()
    cv2.imwrite(str(source / "0.png"), np.full((480, 640, 3), 128, np.uint8))
    # A wall 10 m ahead of the LiDAR, to the left of and above its x axis.
    left_m, up_m = np.meshgrid(np.linspace(1, 5, 21), np.linspace(0, 2, 11))
    points = np.stack([np.full_like(left_m, 10), left_m, up_m], axis=-1).reshape(-1, 3)
    np.save(source / "0.npy", points.astype(np.float32))

    arguments = ["run", source, "--out", tmp_path / "out", "--calibration", calibration_path]
    with pytest.raises(SystemExit) as exit_info:
        main([*map(str, arguments), "--model", "classical", "--save-sparse"])

    assert exit_info.value.code == 0
    sparse = cv2.imread(str(tmp_path / "out" / "sparse" / "0000000000.png"), cv2.IMREAD_UNCHANGED)
    rows, columns = np.nonzero(sparse)
    assert len(rows) == len(points)
    assert (rows.min(), rows.max(), columns.min(), columns.max()) == (130, 230, 70, 270)
    assert (sparse[rows, columns] == 10 * 256).all()
