import json
import tracemalloc

import numpy as np
import pytest

import tallyrt
from tallyrt import Region, Result

IMAGE_SIZE = (50, 37)  # the last row and column of cells are partial
DENSITY = np.random.default_rng(0).random((5, 7), np.float32)
DENSITY_RESULT = Result(np.empty((0, 4)), np.empty(0), None, IMAGE_SIZE, {}, DENSITY, (8.0, 8.0), np.empty((0, 2)))
HALVES = [Region([(-9, -9), (70, -9), (70, 70)]), Region([(-9, -9), (-9, 70), (70, 70), (-9, -9)])]


def test_region_count_integrates_density():
    region = Region([(3, 2.5), (60, 9), (20, 15), (41, 45), (-4, 30)])
    upsampled = DENSITY_RESULT.density_at((500, 370))
    centers = (np.indices(upsampled.shape)[::-1].reshape(2, -1).T + 0.5) / 10
    assert region.count(DENSITY_RESULT) == pytest.approx(upsampled.ravel()[region.contains(centers)].sum(), rel=1e-3)
    assert Region([(8, 8), (16, 8), (16, 12), (8, 12)]).count(DENSITY_RESULT) == pytest.approx(DENSITY[1, 1] / 2)
    assert Region([(60, 0), (90, 0), (90, 30)]).count(DENSITY_RESULT) == pytest.approx(0)
    assert sum(half.count(DENSITY_RESULT) for half in HALVES) == pytest.approx(DENSITY_RESULT.count)


def test_region_count_uses_box_centers_once_on_shared_edges():
    boxes = np.float32([(0, 0, 40, 10), *((start, start, start + 3, start + 3) for start in range(20))])
    result = Result(boxes, np.ones(21), None, IMAGE_SIZE, {})
    assert sum(half.count(result) for half in HALVES) == 21
    assert Region([(18, 0), (22, 0), (22, 8), (18, 8)]).count(result) == 1


def contains_point_naively(corners, x, y):
    """The even-odd rule, with an edge's top and left sides included."""
    crossing_count = 0
    for edge in zip(corners, np.roll(corners, -1, axis=0), strict=True):
        (top_x, top_y), (bottom_x, bottom_y) = sorted(edge, key=lambda corner: corner[1])
        crossing_count += top_y <= y < bottom_y and (bottom_x - top_x) * (y - top_y) > (bottom_y - top_y) * (x - top_x)
    return crossing_count % 2 == 1


@pytest.mark.parametrize("seed", range(5))
def test_region_contains_matches_the_naive_rule_on_edges_and_corners(seed, monkeypatch):
    monkeypatch.setattr("tallyrt.core.regions._MAX_PAIRS_PER_QUERY", 500)
    heights = np.random.default_rng(seed).integers(1, 8, (2, 6))
    corners = np.r_[np.c_[0:12:2, heights[0]], np.c_[10:-2:-2, -heights[1]]]
    points = np.mgrid[-1:12, -8:9].reshape(2, -1).T
    assert Region(corners).contains(points).tolist() == [contains_point_naively(corners, *point) for point in points]


def test_region_accepts_a_slit_to_a_hole():
    region = Region([(0, 0), (9, 0), (9, 9), (0, 9), (0, 0), (3, 3), (3, 6), (6, 6), (6, 3), (3, 3), (3, 3)])
    assert region.contains([(1, 5), (5, 5), (1, 1), (np.nan, 1), (1, np.nan)]).tolist() == [1, 0, 1, 0, 0]
    assert region.contains([]).shape == (0,)


def test_region_memory_is_linear_in_corners_and_points():
    Region([(0, 0), (9, 0), (9, 9)])  # imports shapely
    angles = np.linspace(0, 2 * np.pi, 4000, endpoint=False)
    corners = 1400 * np.c_[np.cos(angles), np.sin(angles)]
    tracemalloc.start()
    inside = Region(corners).contains(np.r_[corners * 0.999, corners * 1.001])
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert inside.tolist() == [True] * 4000 + [False] * 4000 and peak_bytes < 4_000_000


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_load_regions_accepts_windows_encodings(tmp_path, encoding):
    text = json.dumps({"Tür": [[0, 0], [9, 0], [9, 9.5]]}, indent=1, ensure_ascii=False)
    (tmp_path / "regions.json").write_text(text, encoding, newline="\r\n")
    assert tallyrt.load_regions(tmp_path / "regions.json")["Tür"].corners.tolist() == [[0, 0], [9, 0], [9, 9.5]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("door: 1", "must be JSON"),
        ("[[0, 0], [9, 0], [9, 9]]", "must name its regions"),
        ('{"a": [[0, 0], [9, 9]]}', "'a': a region must be three or more"),
        ('{"a": [[0, 0], [9, 0], [9, null]]}', "three or more corners"),
        ('{"a": [{"x": 0, "y": 0}, {"x": 9, "y": 0}, {"x": 9, "y": 9}]}', "three or more corners"),
        ('{"a": [[0, 0], [9, 0], [0, 9], [9, 9]]}', "must not cross"),
        ('{"a": [[0, 0], [1, 0], [1, 1], [0, 1]]}', "not as fractions"),
        ('{"a": [[0, 0], [9, 0], [9, 9]], "a": [[0, 0], [5, 0], [5, 5]]}', "two regions have this name"),
    ],
)
def test_load_regions_rejects_invalid_files(tmp_path, text, message):
    (tmp_path / "regions.json").write_text(text)
    with pytest.raises(tallyrt.Error, match=message):
        tallyrt.load_regions(tmp_path / "regions.json")
