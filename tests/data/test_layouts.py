import numpy as np
import pytest
import torch
from PIL import Image

from stereo_accel import io
from stereo_accel.data import open_dataset

LEFT, RIGHT = (torch.full((3, 6, 8), level / 255) for level in (10, 200))
TRUTH = torch.arange(48.0).view(6, 8).where(torch.arange(8) > 0, torch.nan)


def write_pair(root, left, right):
    io.write_image(root / left, LEFT)
    io.write_image(root / right, RIGHT)


def write_grey(path, values):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.asarray(values, np.uint8)).save(path)


def names(layout, root, split):
    scenes = list(open_dataset(layout, root, split))
    for scene in scenes:
        assert torch.equal(scene.left, LEFT) and torch.equal(scene.right, RIGHT)
    return [scene.name for scene in scenes]


def assert_truth(scene):
    torch.testing.assert_close(scene.disparity, TRUTH, equal_nan=True)


def test_flickr1024_keeps_its_own_splits(tmp_path):
    for folder in ("Train", "Validation", "Test"):
        write_pair(tmp_path, f"{folder}/001_L.png", f"{folder}/001_R.png")
    (tmp_path / "Train/._001_L.png").write_bytes(b"macOS metadata")
    for split in ("train", "validation", "test"):
        assert names("flickr1024", tmp_path, split) == [f"{split}-001"]
    assert names("flickr1024", tmp_path / "Test", "test") == ["test-001"]


def test_ipassr_sets_are_never_trained_on(tmp_path):
    write_pair(tmp_path, "KITTI2012/hr/0001/hr0.png", "KITTI2012/hr/0001/hr1.png")
    assert names("ipassr", tmp_path / "KITTI2012", "test") == ["KITTI2012-0001"]
    with pytest.raises(ValueError, match=r"none of the 1 ipassr scenes .* train split"):
        open_dataset("ipassr", tmp_path, "train")


@pytest.mark.parametrize(
    ("layout", "left", "right", "suffix"),
    [("kitti2012", "colored_0", "colored_1", ""), ("kitti2015", "image_2", "image_3", "_0")],
)
def test_kitti(tmp_path, layout, left, right, suffix):
    base = tmp_path / "training"
    for name in ("000003_10.png", "000170_10.png"):
        write_pair(base, f"{left}/{name}", f"{right}/{name}")
        io.write_disparity(base / f"disp_occ{suffix}" / name, TRUTH)
        io.write_disparity(base / f"disp_noc{suffix}" / name, TRUTH.where(TRUTH > 20, torch.nan))
        if suffix:
            write_grey(base / "obj_map" / name, TRUTH > 40)
    write_pair(base, f"{left}/000003_11.png", f"{right}/000003_11.png")  # the next frame
    assert names(layout, tmp_path, "train") == ["000003_10"]
    assert names(layout, base, "test") == ["000170_10"]
    scene = open_dataset(layout, tmp_path)[0]
    assert_truth(scene)
    assert torch.equal(scene.non_occluded, TRUTH > 20)
    assert torch.equal(scene.foreground, TRUTH > 40) if suffix else scene.foreground is None


@pytest.mark.parametrize(
    ("frames", "truths"),
    [
        ("frames_cleanpass", "disparity"),
        ("monkaa/frames_finalpass", "monkaa/disparity"),
        ("frames_cleanpass", "frames_disparity"),
        ("driving_frames_cleanpass", "driving_disparity"),
    ],
)
def test_scene_flow(tmp_path, frames, truths):
    for clip in ("TRAIN/A/0000", "TEST/B/0001"):
        write_pair(tmp_path / frames / clip, "left/0006.png", "right/0006.png")
        io.write_disparity(tmp_path / truths / clip / "left/0006.pfm", TRUTH)
    assert names("sceneflow", tmp_path, "train") == ["TRAIN-A-0000-0006"]
    assert names("sceneflow", tmp_path, "test") == ["TEST-B-0001-0006"]
    assert_truth(open_dataset("sceneflow", tmp_path)[0])


def test_middlebury_holds_out_every_version_of_a_test_scene(tmp_path):
    for name in ("Motorcycle", "MotorcycleE", "Motorcycle-perfect", "Pipes", "Piano"):
        write_pair(tmp_path / name, "im0.png", "im1.png")
    io.write_disparity(tmp_path / "Piano/disp0GT.pfm", TRUTH)
    write_grey(tmp_path / "Piano/mask0nocc.png", torch.where(TRUTH > 20, 255, 128))
    assert names("middlebury", tmp_path, "train") == ["Piano"]
    assert names("middlebury", tmp_path, "validation") == ["Pipes"]
    assert len(names("middlebury", tmp_path, "test")) == 3
    scene = open_dataset("middlebury", tmp_path)[0]
    assert_truth(scene)
    assert torch.equal(scene.non_occluded, TRUTH > 20)


@pytest.mark.parametrize(
    ("files", "width", "disparity"),
    [
        (("view1", "view5", "disp1"), 413, 40),
        (("view1", "view5", "disp1"), 695, 60),
        (("view1", "view5", "disp1"), 1240, 120),
        (("im2", "im6", "disp2"), 450, 30),
        (("im2", "im6", "disp2"), 900, 60),
    ],
)
def test_middlebury_scales_disparity_to_the_image_size(tmp_path, files, width, disparity):
    for name in files:
        write_grey(tmp_path / "Art" / f"{name}.png", np.full((2, width), 120))
    assert (open_dataset("middlebury", tmp_path)[0].disparity == disparity).all()


def test_plain_folders_with_and_without_splits(tmp_path):
    write_pair(tmp_path / "flat", "left/a.png", "right/a.png")
    io.write_disparity(tmp_path / "flat/disparity/a.pfm", TRUTH)
    assert names("folder", tmp_path / "flat", "test") == ["a"]
    assert_truth(open_dataset("folder", tmp_path / "flat")[0])
    for split in ("train", "test"):
        write_pair(tmp_path / "split" / split, f"left/{split}.png", f"right/{split}.png")
    assert names("folder", tmp_path / "split", "train") == ["train"]


def test_errors_name_what_is_wrong(tmp_path):
    with pytest.raises(ValueError, match=r"layout must be one of .*'eth3d'"):
        open_dataset("eth3d", tmp_path)
    with pytest.raises(ValueError, match="needs the folder"):
        open_dataset("kitti2015")
    with pytest.raises(FileNotFoundError, match="absent is not a folder"):
        open_dataset("kitti2015", tmp_path / "absent")
    with pytest.raises(ValueError, match="expected training/image_2"):
        open_dataset("kitti2015", tmp_path)
    io.write_image(tmp_path / "Piano/im0.png", LEFT)
    with pytest.raises(FileNotFoundError, match=r"im1\.png is missing"):
        open_dataset("middlebury", tmp_path)
    io.write_image(tmp_path / "Piano/im1.png", RIGHT)
    io.write_disparity(tmp_path / "Piano/disp0GT.pfm", TRUTH[:3])
    with pytest.raises(ValueError, match=r"disp0GT\.pfm has size \(3, 8\)"):
        open_dataset("middlebury", tmp_path)[0]
