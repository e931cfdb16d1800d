import numpy as np
import pytest
import tifffile
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from stereo_accel import io

PIXELS = np.random.default_rng(0).integers(0, 256, (12, 20, 3), dtype=np.uint8)
GREY = PIXELS[..., 0]
DEEP_GREY = GREY.astype(np.uint16) * 257


def clean(pixels):
    return torch.from_numpy(np.atleast_3d(pixels).copy()).permute(2, 0, 1).expand(3, -1, -1) / 255


def palette_image():
    image = Image.fromarray(np.arange(240, dtype=np.uint8).reshape(12, 20))
    image.putpalette(PIXELS.tobytes())
    return image


def write_deep_png(path):
    cv2 = pytest.importorskip("cv2")
    cv2.imwrite(str(path), PIXELS[..., ::-1].astype(np.uint16) * 257)


COLOUR_FILES = {
    "plain.png": lambda path: Image.fromarray(PIXELS).save(path),
    "alpha.png": lambda path: Image.fromarray(PIXELS).convert("RGBA").save(path),
    "palette.png": lambda path: palette_image().save(path),
    "palette-alpha.png": lambda path: palette_image().save(path, transparency=bytes(range(240))),
    "deep.png": write_deep_png,
    "deep.tif": lambda path: tifffile.imwrite(path, PIXELS.astype(np.uint16) * 257),
    "planes.tif": lambda path: tifffile.imwrite(
        path,
        PIXELS.transpose(2, 0, 1).astype(np.uint16) * 257,
        photometric="rgb",
        planarconfig="separate",
    ),
    "lzw.TIFF": lambda path: Image.fromarray(PIXELS).save(path, compression="tiff_lzw"),
    "plain.ppm": lambda path: Image.fromarray(PIXELS).save(path),
    "plain.bmp": lambda path: Image.fromarray(PIXELS).save(path),
    "misnamed.jpg": lambda path: Image.fromarray(PIXELS).save(path, "PNG"),
}
GREY_FILES = {
    "grey.png": lambda path: Image.fromarray(GREY).save(path),
    "grey-alpha.png": lambda path: Image.fromarray(GREY).convert("LA").save(path),
    "grey.pgm": lambda path: Image.fromarray(GREY).save(path),
    "deep.pgm": lambda path: path.write_bytes(
        b"P5 20 12 65535\n" + DEEP_GREY.astype(">u2").tobytes()
    ),
    "ten-bit.pgm": lambda path: path.write_bytes(
        b"P5\n# camera\n20 12\n1020\n" + (GREY.astype(int) * 4).astype(">u2").tobytes()
    ),
    "deep.png": lambda path: Image.fromarray(DEEP_GREY).save(path),
    "big-endian.tif": lambda path: tifffile.imwrite(path, DEEP_GREY, byteorder=">"),
    "inverted.tif": lambda path: tifffile.imwrite(path, ~DEEP_GREY, photometric="miniswhite"),
    "float.tif": lambda path: tifffile.imwrite(path, (GREY / 255).astype(np.float32)),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("name", "write", "pixels"),
    [(*each, PIXELS) for each in COLOUR_FILES.items()]
    + [(*each, GREY) for each in GREY_FILES.items()],
)
def test_a_file_as_people_save_it_reads_as_the_clean_one(tmp_path, name, write, pixels):
    write(tmp_path / name)
    assert torch.equal(io.read_image(tmp_path / name), clean(pixels))


@pytest.mark.parametrize("suffix", ["png", "tif", "jpg"])
@pytest.mark.parametrize(("orientation", "turns"), [(3, 2), (6, -1), (8, 1)])
def test_exif_rotation_is_applied(tmp_path, suffix, orientation, turns):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(PIXELS).save(tmp_path / f"turned.{suffix}", exif=exif)
    Image.fromarray(PIXELS).save(tmp_path / f"plain.{suffix}")
    expected = io.read_image(tmp_path / f"plain.{suffix}").rot90(turns, (1, 2))
    assert torch.equal(io.read_image(tmp_path / f"turned.{suffix}"), expected)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("suffix", ["png", "jpg", "tif", "ppm", "bmp", "webp"])
@pytest.mark.parametrize("share", [0, 0.02, 0.5, 0.9])
def test_a_cut_off_image_is_named(tmp_path, suffix, share):
    path = tmp_path / f"cut.{suffix}"
    Image.fromarray(PIXELS).save(path)
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(ValueError, match=f"cut.{suffix}.*cut off"):
        io.read_image(path)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("side", [9000, 100_000])
def test_a_huge_image_is_refused_from_its_header(tmp_path, side):
    (tmp_path / "huge.pgm").write_bytes(f"P5 {side} {side} 255\n".encode())
    with pytest.raises(ValueError, match=r"huge\.pgm is over the limit of 64,000,000"):
        io.read_image(tmp_path / "huge.pgm")


def test_floats_of_unknown_range_are_refused(tmp_path):
    tifffile.imwrite(tmp_path / "wide.tif", GREY.astype(np.float32))
    with pytest.raises(ValueError, match=r"wide\.tif holds values .* outside 0 to 1"):
        io.read_image(tmp_path / "wide.tif")


def test_unequal_views_are_named_with_their_sizes(tmp_path):
    io.write_image(tmp_path / "a.png", torch.rand(3, 4, 6))
    io.write_image(tmp_path / "b.png", torch.rand(3, 4, 7))
    with pytest.raises(ValueError, match=r"a\.png is 6x4, .*b\.png is 7x4"):
        io.read_pair(tmp_path / "a.png", tmp_path / "b.png")


def test_written_images_are_rounded_and_clipped(tmp_path):
    io.write_image(tmp_path / "a.png", torch.tensor([-0.2, 0.6 / 255, 1.3]).expand(3, 1, 3))
    assert np.array(Image.open(tmp_path / "a.png"))[0, :, 0].tolist() == [0, 1, 255]
    with pytest.raises(ValueError, match="NaN"):
        io.write_image(tmp_path / "b.png", torch.full((3, 1, 1), torch.nan))


@given(
    st.integers(1, 9), st.integers(1, 9), st.sampled_from([("pfm", -300, 0), ("png", 0, 1 / 256)])
)
def test_disparity_survives_its_file(tmp_path_factory, height, width, kind):
    suffix, lowest, tolerance = kind
    path = tmp_path_factory.mktemp("maps") / f"map.{suffix}"
    disparity = torch.empty(height, width).uniform_(lowest, 255.9)
    disparity[torch.rand(height, width) < 0.2] = torch.nan
    disparity[0, 0] = 0
    io.write_disparity(path, disparity)
    found = io.read_disparity(path)
    torch.testing.assert_close(found, disparity, rtol=0, atol=tolerance, equal_nan=True)


@pytest.mark.parametrize(("scale", "order"), [("-0.003922", "<"), ("1.0", ">")])
def test_pfm_is_bottom_up_and_its_scale_gives_only_the_byte_order(tmp_path, scale, order):
    values = np.array([1, -2, np.inf, 4], dtype=f"{order}f4")
    (tmp_path / "a.pfm").write_bytes(f"Pf\n2 2\n{scale}\n".encode() + values.tobytes())
    assert io.read_disparity(tmp_path / "a.pfm").nan_to_num(9).tolist() == [[9, 4], [1, -2]]


def test_written_maps_follow_their_formats(tmp_path):
    disparity = torch.tensor([[1.5], [torch.nan]])
    io.write_disparity(tmp_path / "a.pfm", disparity)
    io.write_disparity(tmp_path / "a.png", disparity)
    body = np.array([np.inf, 1.5], dtype="<f4").tobytes()
    assert (tmp_path / "a.pfm").read_bytes() == b"Pf\n1 2\n-1.0\n" + body
    assert np.array(Image.open(tmp_path / "a.png")).tolist() == [[384], [0]]


@pytest.mark.parametrize("value", [256.0, -1.0])
def test_kitti_png_refuses_what_it_cannot_hold(tmp_path, value):
    with pytest.raises(ValueError, match=rf"a\.png.*{value:.2f}.*use \.pfm"):
        io.write_disparity(tmp_path / "a.png", torch.tensor([[5.0, value]]))
    assert not any(tmp_path.iterdir())


def test_eight_bit_maps_need_a_scale_and_pictures_are_not_maps(tmp_path):
    Image.fromarray(np.array([[0, 12]], dtype=np.uint8)).save(tmp_path / "a.png")
    assert io.read_disparity(tmp_path / "a.png", scale=3).nan_to_num(9).tolist() == [[9, 4]]
    with pytest.raises(ValueError, match="unit is unknown"):
        io.read_disparity(tmp_path / "a.png")
    Image.fromarray(PIXELS).save(tmp_path / "b.png")
    with pytest.raises(ValueError, match="colour picture"):
        io.read_disparity(tmp_path / "b.png", scale=1)


def test_colours_run_from_blue_to_red_and_are_black_where_unknown():
    far, near, unknown = io.colourise(torch.tensor([[-5.0, 5.0, torch.nan]]))[:, 0].T
    assert (far.argmax(), near.argmax(), unknown.sum()) == (2, 0, 0)
    assert io.colourise(torch.full((2, 2), torch.nan)).sum() == 0


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    (tmp_path / "a.txt").write_text("old")
    with pytest.raises(KeyboardInterrupt), io.atomic_write(tmp_path / "a.txt") as temporary:
        temporary.write_text("half")
        raise KeyboardInterrupt
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def paired(root, lefts, rights):
    for folder, names in ("l", lefts), ("r", rights):
        (root / folder).mkdir()
        for name in names.split():
            (root / folder / name).touch()
    return [f"{left.name} {right.name}" for left, right in io.pair_folders(root / "l", root / "r")]


@pytest.mark.parametrize(
    ("lefts", "rights", "expected"),
    [
        ("a.png b.png ._a.png Thumbs.db", "b.png a.png notes.txt", ["a.png a.png", "b.png b.png"]),
        ("a.JPG", "a.png", ["a.JPG a.png"]),
        ("1_L.png 2_L.png", "1_R.png 2_R.png", ["1_L.png 1_R.png", "2_L.png 2_R.png"]),
        ("Left07.png", "Right07.png", ["Left07.png Right07.png"]),
        ("bright_left.png", "bright_right.png", ["bright_left.png bright_right.png"]),
        ("NLB_4492EDR.JPG", "NRB_4492EDR.JPG", ["NLB_4492EDR.JPG NRB_4492EDR.JPG"]),
        ("1P12EFFL7M1.png", "1P12EFFR7M1.tif", ["1P12EFFL7M1.png 1P12EFFR7M1.tif"]),
        ("RLB_7.jpg a.png", "RRB_7.jpg a.png", ["RLB_7.jpg RRB_7.jpg", "a.png a.png"]),
    ],
)
def test_folders_pair_by_name(tmp_path, lefts, rights, expected):
    assert paired(tmp_path, lefts, rights) == expected


@pytest.mark.parametrize(
    ("lefts", "rights", "message"),
    [
        ("1.png 2.png", "1.png 3.png", r"no partner .*2\.png.*3\.png"),
        ("1.png 1.jpg", "1.tif", r"1\.jpg.*1\.png.*more than one way"),
        ("NLB_1.png NLB_2.png", "NRB_1.png NRB_3.png", r"no partner .*NLB_2.*NRB_3"),
        ("1.png", "", "holds no images"),
    ],
)
def test_folders_that_do_not_pair_say_why(tmp_path, lefts, rights, message):
    with pytest.raises(ValueError, match=message):
        paired(tmp_path, lefts, rights)


def test_no_picture_is_passed_over_in_silence(tmp_path):
    (tmp_path / "day2").mkdir()
    for name in ("a.png", "b.tga", "no-suffix", ".hidden.png", "day2/c.png"):
        Image.fromarray(PIXELS).save(tmp_path / name, "TGA" if name == "b.tga" else "PNG")
    for name in ("d.heic", "a.lbl", ".DS_Store"):
        (tmp_path / name).write_bytes(b"unknown")
    with pytest.warns(UserWarning, match=r"ing \.hidden\.png [^,]*, d\.heic [^,]*, day2 [^,]*$"):
        assert [path.name for path in io.list_images(tmp_path)] == ["a.png", "b.tga", "no-suffix"]


def test_a_full_disk_names_the_file(tmp_path):
    with pytest.raises(OSError, match=r"No space.*a\.txt"), io.atomic_write(tmp_path / "a.txt"):
        raise OSError(28, "No space left on device")
