import math
import warnings
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import stereo_accel as sa
from stereo_accel.inference import CalibrationWarning, Matcher
from stereo_accel.inference.triangulation import calibration_for
from stereo_accel.io import Calibration, read_calibration

MIDDLEBURY = """cam0=[200 0 60; 0 200 30; 0 0 1]
cam1=[200 0 68; 0 200 30; 0 0 1]
doffs=8
baseline=250
width=128
height=64
ndisp=32
"""
# Two grey cameras that are 0.6 m apart, and two colour ones that are 0.5 m apart.
PROJECTIONS = [f"200 0 60 {-200 * x} 0 210 30 0 0 0 1 0" for x in (0, 0.6, -0.1, 0.4)]
KITTI = "".join(f"P{n}: {row}\n" for n, row in enumerate(PROJECTIONS))
KITTI_RAW = "calib_time: 09-Jan-2012 13:57:47\n" + "".join(
    f"S_rect_0{n}: 1.28e+02 6.4e+01\nP_rect_0{n}: {row}\n" for n, row in enumerate(PROJECTIONS)
)
ZED = "[LEFT_CAM_HD]\nfx=500\nk1=-0.15\np1=0.0001\np2=0.00002\n[STEREO]\nBaseline=60\n"
KALIBR = "cam0:\n  intrinsics: [500, 500, 131, 45]\n  distortion_model: radtan\n"


def projection(position, centre=60):
    return np.array([[200, 0, centre, -200 * position], [0, 210, 30, 0], [0, 0, 1, 0.0]])


def ros(position, centre=60):
    return (
        "image_width: 128\nimage_height: 64\ndistortion_model: plumb_bob\nprojection_matrix:\n"
        f"  rows: 3\n  cols: 4\n  data: {projection(position, centre).ravel().tolist()}\n"
    )


class Twelve(nn.Module):
    def forward(self, left, right):
        return torch.full_like(left[:, 0], 12)


@pytest.fixture
def pair(scene):
    return scene.left[:, 200:264, 300:428], scene.left[:, 200:264, 312:440]


@pytest.fixture
def written(here):
    def write(content):
        (here / "calib.txt").write_bytes(content.encode() if isinstance(content, str) else content)
        return "calib.txt"

    return write


def read_ply(path):
    header, _, body = path.read_bytes().partition(b"end_header\n")
    vertices = np.frombuffer(body, [("place", "<f4", 3), ("colour", "u1", 3)])
    assert f"element vertex {len(vertices)}\n" in header.decode()
    return vertices


@pytest.mark.parametrize(
    "text",
    [
        MIDDLEBURY,
        "\ufeff" + MIDDLEBURY.replace("\n", " \r\n ").replace("=", " = ").replace(";", " ; "),
        "# Our rig\n\n" + MIDDLEBURY.replace("doffs=8\n", "").replace("250", "2.5e2  # mm"),
        MIDDLEBURY.encode("utf-16"),
        MIDDLEBURY.encode("utf-16-be"),
    ],
)
def test_middleburys_file(written, text):
    assert read_calibration(written(text)) == Calibration(200, 0.25, 8, (60, 30), (128, 64), 200)


@pytest.mark.parametrize(("text", "size"), [(KITTI, None), (KITTI_RAW, (128, 64))])
def test_kittis_files(written, text, size):
    for grey, baseline in (False, 0.5), (True, 0.6):
        expected = Calibration(200, baseline, 0, (60, 30), size, 210)
        assert read_calibration(written(text), grey=grey) == expected


@pytest.mark.parametrize("name", ["rig.yml", "rig.xml", "rig.json"])
def test_opencvs_files(here, name):
    cv2 = pytest.importorskip("cv2")

    def read(**matrices):
        file = cv2.FileStorage(name, cv2.FILE_STORAGE_WRITE)
        for key, matrix in matrices.items():
            file.write(key, matrix)
        file.release()
        return read_calibration(name)

    camera, lens = projection(0)[:, :3].copy(), np.array([[-0.1, 0, 0, 0, 0]])
    pose = {"R": np.eye(3), "T": np.array([[-0.5], [0], [0]])}
    raw = camera, lens, camera + np.diag([8], 2), lens, (128, 64), *pose.values()
    first, second, q = cv2.stereoRectify(*raw, flags=0)[2:5]
    offset = second[0, 2] - first[0, 2]
    assert abs(offset) > 1
    for rig in read(P1=first, P2=second, **pose), read(Q=q):
        found = rig.focal, rig.baseline, rig.offset, *rig.centre
        assert found == pytest.approx((first[0, 0], 0.5, offset, *first[:2, 2]))
    assert read(Q=q, imageSize=np.array([128.0, 64])).size == (128, 64)
    with pytest.raises(ValueError, match=r"not rectified.*stereoRectify"):
        read(M1=camera, D1=lens, M2=camera, D2=lens, **pose)


def test_ros_files_are_read_alone_or_with_their_partner(here, written):
    expected = Calibration(200, 0.5, 0, (60, 30), (128, 64), 210)
    echoed = f"height: 64\nwidth: 128\ndistortion_model: x\nP: {projection(0.5).ravel().tolist()}\n"
    assert read_calibration(written(echoed + "roi:\n  width: 0\n---\n" + echoed)) == expected
    (here / "right.yaml").write_text(ros(0.5))
    assert read_calibration("right.yaml") == expected
    (here / "left.yaml").write_text(ros(0, centre=52))
    for name in "left.yaml", "right.yaml":
        assert read_calibration(name) == replace(expected, offset=8, centre=(52, 30))


def test_two_projection_matrices_are_found_under_any_keys(written):
    def rows(position):
        return "\n".join(" ".join(map(str, row)) for row in projection(position))

    ost = "".join(
        f"# oST version 5.0\n\n[image]\n\nwidth\n128\n\nheight\n64\n\n[stereo/{side}]\n\n"
        f"camera matrix\n190 0 61\n0 190 31\n0 0 1\n\nprojection\n{rows(position)}\n"
        for side, position in (("left", 0), ("right", 0.5))
    )
    expected = Calibration(200, 0.5, 0, (60, 30), None, 210)
    assert read_calibration(written(ost)) == replace(expected, size=(128, 64))
    printed = f"projR =\n{projection(0.5)}\npose =\n{np.eye(3, 4)}\nprojL =\n{projection(0)}\n"
    assert read_calibration(written(printed)) == expected


@pytest.mark.parametrize(
    "text", ["200 0 60 0 210 30 0 0 1 \n0.5\n", "2e2,0,60\r\n0,210,30\r\n0,0,1\r\n.5"]
)
def test_a_camera_matrix_and_a_baseline(written, text):
    assert read_calibration(written(text)) == Calibration(200, 0.5, 0, (60, 30), None, 210)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (MIDDLEBURY.replace("250", "250,5"), "baseline on line 4 must be a number.*'250,5'"),
        (MIDDLEBURY.replace("250", "-250"), "baseline must be a positive number"),
        (MIDDLEBURY.replace("baseline=250\n", ""), "it has no baseline"),
        (MIDDLEBURY + "doffs=9", "doffs is given again on line 8"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "it is not text"),
        (KITTI[:-8], "P3 on line 4 must be 12 numbers"),
        ("colour: red", "neither Middlebury's cam0 nor KITTI's"),
        ("200 0 60 0 210 30 0 0 1", "camera matrix and baseline must be 10 numbers"),
        ("200 0 0 0 210 0 60 30 1 0.5", "must be fx 0 cx"),
        ("%YAML:1.0\nP1: [1, 2", "flow sequence"),
        ("<opencv_storage><P1>", "no element found"),
        (f"P1: {projection(0)}\nP2: {projection(0) - 99 * np.eye(3, 4, 2)[[2, 1, 2]]}", "side by"),
        (ros(0), "one camera's, with no baseline"),
        (ZED, "a ZED camera's .* not rectified.* focal and baseline"),
        (KALIBR, "a Kalibr calibration.* not rectified"),
        ("#" * (2**20 + 1), "too large"),
    ],
    ids=lambda value: "" if len(value) > 60 else None,
)
def test_a_bad_file_is_explained(written, content, cause):
    with pytest.raises(ValueError, match=f"calib.txt cannot be used: .*{cause}"):
        read_calibration(written(content))


def test_depth_is_metric_and_nan_where_it_is_not_trusted(pair, written):
    def depth(*views, **how):
        return sa.depth(*views, weights=Twelve(), **how)

    found = depth(*pair, focal=np.float32(240), baseline=0.1)
    assert found[:, :12].isnan().all() and found.isfinite().float().mean() > 0.8
    assert found[found.isfinite()].unique().tolist() == pytest.approx([2])
    assert depth(*pair, calibration=written(MIDDLEBURY)).nanmean() == pytest.approx(2.5)
    assert depth(*pair, calibration=written(KITTI)).nanmean() == pytest.approx(100 / 12)
    greys = (view[1].numpy() for view in pair)
    assert np.nanmean(depth(*greys, calibration=written(KITTI))) == pytest.approx(10)
    assert depth(*pair, focal=1, baseline=1, offset=-12).isnan().all()
    with pytest.raises(ValueError, match="beyond infinity: the views are swapped"):
        depth(*pair, focal=1, baseline=1, offset=-20)


def test_a_calibration_for_another_size_is_scaled_or_refused(pair):
    double = Calibration(400, 0.25, 16, size=(256, 128))
    with pytest.warns(CalibrationWarning, match=r"scaled by 0\.5"):
        assert sa.depth(*pair, calibration=double, weights=Twelve()).nanmean() == 2.5
    with pytest.raises(ValueError, match="is 128x64, and the calibration is for 256x200"):
        sa.depth(*pair, calibration=Calibration(400, 1, size=(256, 200)), weights=Twelve())
    with pytest.warns(CalibrationWarning, match="centre at column 600"):
        sa.depth(*pair, calibration=Calibration(400, 1, centre=(600, 30)), weights=Twelve())


@pytest.mark.parametrize(
    ("centre", "fits", "resized"),
    [((609.6, 172.9), (1242, 375), (1280, 384)), ((326, 232), (640, 480), (560, 420))],
)
def test_a_calibration_with_no_size_is_questioned_until_that_is_given(centre, fits, resized):
    def fitted(size, calibrated=None):
        pair = Matcher(Twelve()).open(*torch.zeros(2, size[1], size[0]))
        return calibration_for(pair, Calibration(700, 1, centre=centre), calibrated).focal

    with pytest.warns(CalibrationWarning, match="if the views were resized"):
        fitted(resized)
    with warnings.catch_warnings(action="error"):
        assert fitted(fits) == 700
        assert fitted(resized, fits) == pytest.approx(700 * resized[0] / fits[0])


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ({"focal": 700}, "needs both focal and baseline"),
        ({"focal": 700, "calibration": "calib.txt"}, "not both"),
        ({"focal": 700, "baseline": 1, "ply": "left.png"}, "must end in .ply"),
        ({"focal": 700, "baseline": 0}, "baseline must be a positive number, got 0"),
        ({"focal": math.nan, "baseline": 1}, "focal must be a positive number, got nan"),
    ],
)
def test_bad_geometry_is_named(pair, how, message):
    with pytest.raises(ValueError, match=message):
        sa.depth(*pair, **how)


@given(height=st.integers(1, 300), focal=st.floats(10, 1000), centre=st.floats(-5, 50))
def test_points_project_back_onto_their_pixels(tmp_path_factory, height, focal, centre):
    path = tmp_path_factory.mktemp("cloud") / "a.ply"
    depth = (1 + torch.rand(height, 5)).masked_fill(torch.rand(height, 5) < 0.3, torch.nan)
    image = torch.randint(256, (3, height, 5))
    calibration = Calibration(focal, 1, centre=(2, centre), focal_y=2 * focal)
    sa.io.write_point_cloud(path, depth, image / 255, calibration)
    vertices, (rows, columns) = read_ply(path), np.nonzero(depth.isfinite().numpy())
    x, y, z = vertices["place"].T
    np.testing.assert_allclose(focal * x / z + 2, columns, atol=1e-3)
    np.testing.assert_allclose(2 * focal * y / z + centre, rows, atol=1e-3)
    np.testing.assert_array_equal(z, depth[rows, columns])
    np.testing.assert_array_equal(vertices["colour"], image[:, rows, columns].T)


def test_the_command(cli, here, pair, written):
    for side, view in zip(("left", "right"), pair, strict=True):
        sa.io.write_image(f"{side}/000007_10.png", view)
    views = "left/000007_10.png right/000007_10.png --max-disparity 16"
    assert " m, " in cli(f"depth {views} -o a.tif --calibration {written(MIDDLEBURY)}").out
    depth = sa.io.read_disparity("a.tif")
    assert depth.nanmedian() == pytest.approx(2.5, rel=0.02)
    np.testing.assert_array_equal(read_ply(here / "a.ply")["place"][:, 2], depth[depth.isfinite()])

    (here / "calib").mkdir()
    (here / "calib/000007.txt").write_text(KITTI)
    cli("depth left right --max-disparity 16 -o out --calib calib --format png")
    assert sa.io.read_disparity("out/000007_10.png").nanmedian() == pytest.approx(8.33, rel=0.03)
    assert (here / "out/clouds/000007_10.ply").exists()

    before = set(here.iterdir())
    cli(f"depth {views} -o b.ply --focal 200 --baseline 0.5")
    assert "already exists" in cli(f"depth {views} -o a.pfm --focal 1 --baseline 1", status=1).err
    assert "needs both" in cli(f"depth {views} -o c.pfm", status=1).err
    assert "256" in cli(f"depth {views} -o d.png --focal 2000 --baseline 5", status=1).err
    assert set(here.iterdir()) - before == {here / "b.ply"}


@pytest.mark.parametrize("how", ["--baseline 60", "--baseline 0.06 --png-scale 1000"])
def test_depth_in_millimetres_around_a_given_centre(cli, here, pair, how):
    sa.io.write_image("l.png", pair[0]), sa.io.write_image("r.png", pair[1])
    cli(f"depth l.png r.png -o d.png --max-disparity 16 --focal 500 --centre 62 30 {how}")
    stored = sa.io.read_disparity("d.png", scale=1)
    assert stored.nanmedian() == pytest.approx(2500, rel=0.02)
    x, y, z = read_ply(here / "d.ply")["place"].T
    pixels = np.stack([500 * y / z + 30, 500 * x / z + 62], 1)
    np.testing.assert_allclose(pixels, stored.isfinite().nonzero(), atol=1e-3)
