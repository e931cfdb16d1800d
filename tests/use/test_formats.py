"""Deep data, scientific files, and both views in one file."""

import struct
import zlib

import numpy as np
import pytest
import tifffile
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image, ImageCms

import stereo_accel as sa
from stereo_accel import io
from stereo_accel.io.images import read_picture

imagecodecs = pytest.importorskip("imagecodecs")

DEEP = np.random.default_rng(0).integers(0, 65536, (12, 20, 3), dtype=np.uint16)
GREY, PLANES, BYTES = DEEP[..., 0], DEEP.transpose(2, 0, 1), (DEEP >> 8).astype(np.uint8)
TURN_RIGHT = b"II*\0" + struct.pack("<IHHHIII", 8, 1, 0x0112, 3, 1, 6, 0)
PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


def floats(samples, white):
    return torch.tensor(np.atleast_3d(samples) / white).float().permute(2, 0, 1).expand(3, -1, -1)


def tiff(samples, **options):
    return lambda path: tifffile.imwrite(path, samples, **options)


def raw(content):
    return lambda path: path.write_bytes(content)


def png_with(samples, name, content):
    whole, chunk = imagecodecs.png_encode(samples), name + content
    chunk = struct.pack(">I", len(content)) + chunk + struct.pack(">I", zlib.crc32(chunk))
    return whole[:33] + chunk + whole[33:]


def thumbnail_first(path):
    with tifffile.TiffWriter(path) as file:
        file.write(BYTES[::4, ::4], metadata=None)
        file.write(DEEP, metadata=None)


def composite_in_another_order(path):
    tables = [np.outer(np.eye(3)[shown], range(256)).astype(np.uint8) for shown in (2, 0, 1)]
    tifffile.imwrite(path, PLANES[[2, 0, 1]], imagej=True, metadata={"axes": "CYX", "LUTs": tables})


def through_pillow(mode):
    return lambda path: Image.fromarray(BYTES).convert(mode).save(path)


def as_pillow_shows(mode):
    return np.array(Image.fromarray(BYTES).convert(mode).convert("RGB"))


FILES = {
    "colour.png": (raw(imagecodecs.png_encode(DEEP)), DEEP, 65535),
    "alpha.png": (raw(imagecodecs.png_encode(np.dstack([DEEP, GREY]))), DEEP, 65535),
    "grey-alpha.png": (raw(imagecodecs.png_encode(DEEP[..., :2].copy())), GREY, 65535),
    "ten.png": (raw(imagecodecs.png_encode(DEEP >> 6)), DEEP >> 6, 1023),
    "dark-twelve.png": (raw(png_with(DEEP >> 7, b"sBIT", b"\14" * 3)), DEEP >> 7, 4095),
    "scaled-twelve.png": (
        raw(png_with(DEEP >> 9 << 4, b"sBIT", b"\14" * 3)),
        DEEP >> 9 << 4,
        65535,
    ),
    "colour.ppm": (raw(b"P6 20 12 65535\n" + DEEP.astype(">u2").tobytes()), DEEP, 65535),
    "twelve.pgm": (raw(b"P5 20 12 65535\n" + (GREY >> 4).astype(">u2").tobytes()), GREY >> 4, 4095),
    "dark.pgm": (
        raw(b"P5\r\n20 12\r\n4095\r\n" + (GREY >> 8).astype(">u2").tobytes()),
        GREY >> 8,
        4095,
    ),
    "text.ppm": (
        raw(f"P3 20 12 4095 {' '.join(map(str, (DEEP >> 8).flat))}".encode()),
        DEEP >> 8,
        4095,
    ),
    "colour.jp2": (raw(imagecodecs.jpeg2k_encode(DEEP >> 6, bitspersample=12)), DEEP >> 6, 4095),
    "colour.avif": (
        raw(imagecodecs.avif_encode(DEEP >> 8, level=100, bitspersample=10)),
        DEEP >> 8,
        1023,
    ),
    "turned.png": (raw(png_with(np.rot90(DEEP).copy(), b"eXIf", TURN_RIGHT)), DEEP, 65535),
    "lzw.tif": (tiff(DEEP, compression="lzw", predictor=True, byteorder=">"), DEEP, 65535),
    "tiled.tif": (tiff(DEEP, tile=(16, 16), bigtiff=True), DEEP, 65535),
    "imagej.tif": (tiff(PLANES, imagej=True, metadata={"axes": "CYX"}), DEEP, 65535),
    "imagej-order.tif": (composite_in_another_order, DEEP, 65535),
    "ome.tif": (
        tiff(PLANES, ome=True, photometric="minisblack", metadata={"axes": "CYX"}),
        DEEP,
        65535,
    ),
    "bands.tif": (tiff(DEEP, photometric="minisblack", planarconfig="contig"), DEEP, 65535),
    "thumbnail.tif": (thumbnail_first, DEEP, 65535),
    "big-endian.tif": (
        tiff(np.float32(DEEP / 65535), byteorder=">", photometric="rgb"),
        DEEP,
        65535,
    ),
    "double.tif": (tiff(GREY / 65535, compression="zlib"), GREY, 65535),
    "uint32.tif": (tiff(GREY.astype(np.uint32) * 65537), GREY, 65535),
    "int32.tif": (tiff(GREY.astype(np.int32) >> 4), GREY >> 4, 4095),
    "int16.tif": (tiff((GREY >> 2).astype(np.int16)), GREY >> 2, 16383),
    "stated.tif": (tiff(GREY >> 8, extratags=[(281, "H", 1, 4095)]), GREY >> 8, 4095),
    **{
        f"{mode}.tif": (through_pillow(mode), as_pillow_shows(mode), 255)
        for mode in ("1", "P", "LA", "RGBA", "CMYK", "YCbCr")
    },
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", FILES)
def test_every_bit_is_read_on_the_datas_own_scale(tmp_path, name):
    write, samples, white = FILES[name]
    write(tmp_path / name)
    found = io.read_image(tmp_path / name)
    torch.testing.assert_close(found, floats(samples, white), atol=2e-7, rtol=0)


@pytest.mark.parametrize(
    "name", ["colour.png", "colour.ppm", "lzw.tif", "imagej.tif", "thumbnail.tif", "colour.jp2"]
)
def test_a_deep_file_that_is_cut_off_is_named(tmp_path, name):
    FILES[name][0](path := tmp_path / name)
    path.write_bytes(path.read_bytes()[:900])
    with pytest.raises(ValueError, match=f"{name} is cut off"):
        io.read_image(path)


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (tiff(np.stack([GREY] * 5)), "stack of 5"),
        (tiff(np.stack([GREY] * 2)), "stack of 2"),
        (tiff(np.dstack([DEEP] * 2), photometric="minisblack", planarconfig="contig"), "6 bands"),
        (tiff(GREY.astype(np.complex64)), "not real numbers"),
        (tiff(GREY.astype(np.int16)), "outside 0 to"),
        (tiff(DEEP, photometric="cielab"), "CIELAB"),
        (raw(imagecodecs.jpeg8_encode(GREY >> 4, bitspersample=12)), "12-bit"),
        (raw(b"\0\0\0\x18ftypheic\0\0\0\0mif1heic" + bytes(99)), "not in a supported format"),
        (raw(b"PDS_VERSION_ID = PDS3\r\n" + bytes(99)), "not in a supported format"),
    ],
)
def test_a_sound_file_that_is_not_taken_is_not_called_cut_off(tmp_path, write, cause):
    write(tmp_path / "a.tif")
    with pytest.raises(ValueError, match=cause) as refusal:
        io.read_image(tmp_path / "a.tif")
    assert "cut off" not in str(refusal.value)


def test_views_share_one_depth_and_a_given_depth_is_obeyed(here):
    io.write_image("bright.png", GREY >> 4)
    io.write_image("dark.png", GREY >> 7)
    torch.testing.assert_close(io.read_pair("bright.png", "dark.png")[1], floats(GREY >> 7, 4095))
    torch.testing.assert_close(io.read_image("dark.png", np.int64(16)), floats(GREY >> 7, 65535))
    with pytest.raises(ValueError, match=r"bright\.png holds values .* outside 0 to 1023"):
        io.read_image("bright.png", bits=10)


@given(st.data(), st.sampled_from(["png", "tif"]), st.sampled_from([np.uint8, np.uint16]))
def test_written_samples_come_back_exactly(tmp_path_factory, data, suffix, dtype):
    shape = data.draw(st.tuples(st.integers(1, 40), st.integers(1, 5), st.sampled_from([1, 3])))
    samples, path = data.draw(arrays(dtype, shape)), tmp_path_factory.mktemp("a") / f"a.{suffix}"
    io.write_image(path, samples)
    found = read_picture(path).samples
    assert found.dtype == dtype and np.array_equal(found, samples)


@pytest.mark.parametrize("ending", [b"\n", b"\r\n", b" \n", b" \r\n", b"\r", b" ", b"\n\n"])
@pytest.mark.parametrize("first_byte", [0, *b"\n\r "])
def test_a_pfm_header_may_end_in_any_blanks(tmp_path, ending, first_byte):
    body = bytes([first_byte]) + np.array([3, 4], "<f4").tobytes()[1:]
    (tmp_path / "a.pfm").write_bytes(ending.join([b"Pf", b"2 1", b"-1.0", body]))
    assert io.read_disparity(tmp_path / "a.pfm").tolist() == [np.frombuffer(body, "<f4").tolist()]


def test_maps_that_other_programs_wrote(here):
    values = np.array([[1.5, np.inf], [-2, 0]])
    np.save("batched.npy", np.asfortranarray(values.astype(">f8"))[None, None])
    tifffile.imwrite("big-endian.tif", values.astype(np.float32), byteorder=">")
    (here / "a.pfm").write_bytes(
        b"PF 2 2 1\n" + values[::-1].repeat(3).astype(">f4").tobytes() + b"\n"
    )
    no_data = [("GDAL_NODATA", "s", 0, "-9999")]
    tifffile.imwrite("gdal.tif", np.nan_to_num(values, posinf=-9999), extratags=no_data)
    for name in ("batched.npy", "big-endian.tif", "a.pfm", "gdal.tif"):
        assert io.read_disparity(name).nan_to_num(9).tolist() == [[1.5, 9], [-2, 0]]
    np.save("code.npy", np.array([{}]))
    np.save("whole.npy", np.ones((2, 2), np.uint16))
    for name, cause in ("code.npy", "not a complete .npy file"), ("whole.npy", "unit"):
        with pytest.raises(ValueError, match=cause):
            io.read_disparity(name)


@pytest.mark.parametrize("suffix", ["pfm", "png", "npy", "tif"])
def test_arrays_are_written_and_coloured_as_tensors_are(tmp_path, suffix):
    values = np.array([[1.5, np.nan, 7]])[:, ::-1]
    io.write_disparity(tmp_path / f"a.{suffix}", values)
    found = io.read_disparity(tmp_path / f"a.{suffix}")
    np.testing.assert_array_equal(found, values)
    assert torch.equal(io.colourise(values), io.colourise(found))


def test_both_views_come_from_one_file(here):
    dark, light = (Image.new("RGB", (16, 8), (shade,) * 3) for shade in (51, 204))
    both = Image.fromarray(np.hstack([dark, light]))
    dark.save("a.mpo", save_all=True, append_images=[light.resize((4, 2)), light])
    dark.copy().save("pages.tif", save_all=True, append_images=[light.copy()])
    dark.copy().save("wiggle.gif", save_all=True, append_images=[light.copy()])
    both.save("halves.png")
    both.save("with-preview.jpg", "MPO", save_all=True, append_images=[dark.copy()])
    both.transpose(Image.Transpose.FLIP_LEFT_RIGHT).save("crossed.jps", "JPEG")
    for path in here.iterdir():
        expected = torch.full((3, 8, 16), 0.2), torch.full((3, 8, 16), 0.8)
        torch.testing.assert_close(io.read_pair(path), expected, atol=0.01, rtol=0, msg=path.name)
    content = (here / "with-preview.jpg").read_bytes()
    (here / "edited.jpg").write_bytes(content[: content.rindex(b"\xff\xd8\xff")])
    assert torch.equal(io.read_image("edited.jpg"), io.read_image("with-preview.jpg"))
    both.resize((31, 8)).save("odd.png")
    with pytest.raises(ValueError, match=r"odd\.png is 31 pixels wide"):
        io.read_pair("odd.png")


def test_one_photograph_is_not_read_as_a_pair(here, scene):
    left, right = (view[:, 200:296, 260:516] for view in (scene.left, scene.right))
    io.write_image("pair.png", torch.cat([left, right], 2))
    torch.testing.assert_close(io.read_pair("pair.png"), (left, right))
    io.write_image("photograph.png", left)
    with pytest.raises(ValueError, match=r"photograph\.png does not hold two views"):
        io.read_pair("photograph.png")


@pytest.mark.parametrize(
    ("name", "write", "result", "white"),
    [
        (
            "a.png",
            lambda s: raw(png_with(s, b"iCCP", b"p\0\0" + zlib.compress(PROFILE))),
            "a.png",
            4095,
        ),
        ("a.tif", lambda s: tiff(s, iccprofile=PROFILE), "a.png", 1023),
        (
            "a.tif",
            lambda s: tiff(
                s.astype(np.int32), iccprofile=PROFILE, photometric="rgb" if s.ndim == 3 else None
            ),
            "a.tif",
            4095,
        ),
    ],
)
@pytest.mark.parametrize("channels", [np.s_[:], 1])
def test_results_keep_their_inputs_form(
    cli, here, weights, views, name, write, result, white, channels
):
    pair = [view.permute(1, 2, 0).numpy()[..., channels] for view in views]
    for side, view in zip("lr", pair, strict=True):
        (here / side).mkdir()
        write(np.ascontiguousarray((view * white).round(), np.uint16))(here / side / name)
    cli("upscale l r -o out --precision fp32 --weights", weights["upscale"])
    given, found = read_picture(f"l/{name}"), read_picture(f"out/left/{result}")
    assert (found.samples.dtype, found.colours.profile) == (given.samples.dtype, PROFILE)
    expected = np.atleast_3d(sa.upscale(*pair, weights=weights["upscale"], precision="fp32")[0])
    assert expected.shape[2] == given.samples.shape[2]
    np.testing.assert_allclose(found.samples / white, expected, atol=2 / white)
