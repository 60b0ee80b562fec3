import hashlib
import random
import subprocess
import sys
from itertools import pairwise
from math import ceil

import numpy as np
import pytest
from bytebudget import ImageError, SettingsError, compress_image, tile_image
from bytebudget._formats.image_tokens import seen_size
from bytebudget._media.picture import Picture
from PIL import Image, ImageOps

from tests.support import pictures
from tests.support.pictures import (
    QUADRANTS,
    corners,
    load,
    noise,
    photo,
    psnr,
    quadrants,
    save,
    uri,
)

MiB = 2**20
GREYS = corners(quadrants().convert("L"))
DEEP_GREY = Image.fromarray(np.asarray(quadrants().convert("L")).astype(np.uint16) * 257)


def assert_colours(result, expected=QUADRANTS):
    image = load(result.data)
    assert (image.get_format_mimetype(), image.size) == (
        result.media_type,
        (result.width, result.height),
    )
    assert np.abs(corners(image) - expected).max() <= 6


def cutout(size=(400, 240)):
    """The quadrants, with the last one transparent."""
    image = quadrants(*size).convert("RGBA")
    image.paste((0, 0, 0, 0), (size[0] // 2, size[1] // 2, *size))
    return image


def test_an_image_that_needs_nothing_comes_back_byte_for_byte(tmp_path):
    file = save(quadrants(2048, 1248), "JPEG")
    (path := tmp_path / "a.png").write_bytes(file)
    forms = [
        file,
        bytearray(file),
        memoryview(file),
        uri(file),
        pictures.b64(file),
        path,
        str(path),
    ]
    for form in forms:
        result = compress_image(form)
        assert (result.data, result.data_uri) == (file, uri(file, "image/jpeg"))
        assert (result.changed, result.scale, result.warning) == (False, 1.0, None)
        assert result.bytes_before == result.bytes_after == len(file)


def test_the_threshold_itself_is_small_enough():
    file = save(photo(300, 200))
    assert not compress_image(file, threshold=len(file), target=30_000).changed
    assert compress_image(file, threshold=len(file) - 1, target=30_000).bytes_after <= 30_000


def test_padding_after_the_trailer_is_no_reason_to_touch_a_file():
    file = save(quadrants(), "JPEG") + b"\0" * 100
    assert compress_image(file).data == file


def test_a_png_that_scaling_makes_smaller_stays_a_png():
    image = pictures.screenshot(2880, 1800, zoom=2)
    result = compress_image(save(image, compress_level=0))
    assert (result.media_type, result.width, result.height) == ("image/png", 1997, 1248)
    assert psnr(load(result.data), image.resize((1997, 1248), Image.Resampling.LANCZOS)) > 40


def test_a_heavy_image_keeps_its_dimensions_if_quality_is_enough():
    file = save(photo(1920, 1080), compress_level=1)
    result = compress_image(file)
    assert (result.media_type, result.scale) == ("image/jpeg", 1.0)
    assert result.bytes_before == len(file)
    assert result.bytes_after == len(result.data) <= 1.2 * MiB
    assert psnr(load(result.data), photo(1920, 1080)) > 34


def test_the_ladder_has_six_steps_and_then_warns(monkeypatch, caplog):
    steps, encode = [], Picture.encode
    monkeypatch.setattr(
        Picture, "encode", lambda self, f, q: steps.append((self.size[0], q)) or encode(self, f, q)
    )
    result = compress_image(save(noise(1000, 500)), threshold="20KB", target="10KB")
    assert steps == [(1000, 80), (1000, 70), (1000, 60), (850, 60), (722, 60), (614, 60)]
    assert result.width == 614
    assert "over the target" in result.warning
    assert result.warning in caplog.text


def test_a_result_is_never_larger_than_an_acceptable_input():
    file = save(quadrants().quantize(4), optimize=True)
    result = compress_image(file, threshold="200B", target="100B")
    assert result.data == file
    assert result.warning


def stripes():
    """Two colours, which take few bytes until scaling blends them."""
    return Image.fromarray(np.random.default_rng(0).random((1, 2880)).repeat(1800, 0) < 0.5)


GROWERS = {
    "text": lambda: save(pictures.screenshot(2880, 1800, zoom=2)),
    "palette": lambda: save(pictures.screenshot(2880, 1800, zoom=2).quantize(4)),
    "stripes": lambda: save(stripes()),
    "gif": lambda: save(stripes(), "GIF"),
    "lossless webp": lambda: save(stripes(), "WEBP", lossless=True, method=0),
    "rough jpeg": lambda: save(photo(2200, 1200), "JPEG", quality=10),
}


@pytest.mark.parametrize("kind", GROWERS)
def test_the_default_size_is_never_worth_more_bytes(kind, caplog):
    file = GROWERS[kind]()
    for options in ({}, {"provider": "anthropic"}, {"provider": "mistral"}, {"max_edge": 2880}):
        result = compress_image(file, **options)
        assert len(result.data) < len(file) if result.changed else result.data == file
        assert (result.width, result.height) == load(result.data).size
    assert not caplog.text


@pytest.mark.parametrize("kind", GROWERS)
@pytest.mark.parametrize(
    "limit",
    [{"max_edge": 2048}, {"max_patches": 2500}, {"provider": "bedrock"}, {"model": "gpt-5.4"}],
    ids=str,
)
def test_a_real_limit_holds_and_grows_a_file_as_little_as_it_can(kind, limit):
    file = GROWERS[kind]()
    result = compress_image(file, **limit)
    assert result.width <= 2048
    pixels = load(file).convert("L" if kind in ("stripes", "gif") else "RGB")
    scaled = Picture.of(pixels, (result.width, result.height))
    smaller = min(len(scaled.png(10**9)), len(scaled.encode("jpeg", 80)))
    assert result.bytes_after <= max(len(file), smaller * 1.05)


def test_any_size_comes_out_within_the_limits_and_in_shape():
    rng = random.Random(0)
    for _ in range(60):
        width, height = (int(2 ** rng.uniform(0, 11)) for _ in "wh")
        edge, patches = rng.randint(1, 700), rng.randint(1, 300)
        image = photo(300, 200).resize((width, height)).convert(rng.choice(["L", "RGB", "RGBA"]))
        result = compress_image(save(image, compress_level=0), max_edge=edge, max_patches=patches)
        size = result.width, result.height
        assert max(size) <= min(edge, max(width, height))
        assert ceil(size[0] / 32) * ceil(size[1] / 32) <= patches
        assert size == pytest.approx((width * result.scale, height * result.scale), abs=1)
        assert psnr(load(result.data), image.resize(size, Image.Resampling.LANCZOS)) > 33


KINDS = {
    "palette": (save(quadrants().quantize(4)), QUADRANTS),
    "16-bit colour": (pictures.deep_png(quadrants()), QUADRANTS),
    "interlaced": (pictures.interlaced_png(quadrants()), QUADRANTS),
    "progressive": (save(quadrants(), "JPEG", progressive=True), QUADRANTS),
    "cmyk": (save(quadrants().convert("CMYK"), "JPEG"), QUADRANTS),
    "bmp": (save(quadrants(), "BMP"), QUADRANTS),
    "tiff": (save(quadrants(), "TIFF"), QUADRANTS),
    "webp": (save(quadrants(), "WEBP"), QUADRANTS),
    "animated gif": (pictures.animation("GIF"), QUADRANTS),
    "animated png": (pictures.animation("PNG"), QUADRANTS),
    "animated webp": (pictures.animation("WEBP"), QUADRANTS),
    "broken profile": (save(quadrants(), icc_profile=b"nonsense"), QUADRANTS),
    "broken exif": (save(quadrants(), exif=b"Exif\0\0nonsense"), QUADRANTS),
    "grey": (save(quadrants().convert("L")), GREYS),
    "grey jpeg": (save(quadrants().convert("L"), "JPEG"), GREYS),
    "grey with alpha": (save(quadrants().convert("LA")), GREYS),
    "16-bit grey": (save(DEEP_GREY), GREYS),
    "16-bit grey tiff": (save(DEEP_GREY, "TIFF"), GREYS),
    "float tiff": (save(quadrants().convert("F").point(lambda v: v / 255), "TIFF"), GREYS),
    "one bit": (save(quadrants().convert("1", dither=Image.Dither.NONE)), (GREYS > 127) * 255),
}


@pytest.mark.parametrize("kind", KINDS)
def test_ordinary_files_come_out_looking_right(kind):
    file, colours = KINDS[kind]
    for form in (file, load(file)):
        result = compress_image(form, max_edge=200)
        assert (result.width, result.height, result.warning) == (200, 120, None)
        assert_colours(result, colours)
        assert getattr(load(result.data), "n_frames", 1) == 1


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_rotation_is_applied_and_metadata_dropped(orientation, format):
    exif = Image.Exif()
    exif.update({0x0112: orientation, 0x010F: "Secret Camera"})
    file = save(quadrants(), format, exif=exif)
    upright = ImageOps.exif_transpose(load(save(quadrants(), exif=exif)))
    for form in (file, load(file)):
        result = compress_image(form, max_edge=200)
        assert_colours(result, corners(upright))
        assert (result.scale, result.to_original(result.width, result.height)) == (
            0.5,
            upright.size,
        )
        assert b"Secret" not in result.data
        assert not load(result.data).getexif()


@pytest.mark.parametrize(("format", "mode"), [("PNG", "RGB"), ("PNG", "RGBA"), ("JPEG", "RGB")])
def test_a_wide_gamut_profile_is_applied(format, mode):
    image = Image.new(mode, (400, 240), (200, 80, 80, 128)[: len(mode)])
    file = save(image, format, icc_profile=pictures.wide_gamut_profile())
    result = load(compress_image(file, max_edge=200).data)
    assert result.getpixel((50, 50)) == pytest.approx((217, 69, 75, 128)[: len(mode)], abs=4)
    assert "icc_profile" not in result.info


@pytest.mark.parametrize("size", [(1, 5000), (5000, 1), (1, 200_000)])
def test_one_pixel_wide(size):
    result = compress_image(save(Image.new("RGB", size, QUADRANTS[0])), max_edge=2048)
    assert sorted((result.width, result.height)) == [1, 2048]
    assert_colours(result, QUADRANTS[0])


def test_real_transparency_gives_webp_and_an_opaque_channel_does_not():
    image = photo(400, 240).convert("RGBA")
    small = {"threshold": "60KB", "target": "50KB"}
    assert compress_image(save(image), **small).media_type == "image/jpeg"
    image.putpixel((399, 239), (0, 0, 0, 0))
    result = compress_image(save(image), **small)
    assert result.media_type == "image/webp"
    assert load(result.data).getpixel((399, 239))[3] == 0


@pytest.mark.parametrize("palette", [False, True])
def test_transparency_that_starts_far_down_survives_scaling_without_a_fringe(palette):
    image = cutout((2400, 1600))
    result = load(
        compress_image(save(image.quantize(4) if palette else image), max_patches=2500).data
    )
    pixels = np.asarray(result)
    assert np.abs(corners(result)[:3] - QUADRANTS[:3]).max() <= 2
    assert (pixels[0, :, 3].min(), pixels[-1, -1, 3]) == (255, 0)
    edge = pixels[-1][pixels[-1, :, 3] > 100]
    assert np.abs(edge[:, :3].astype(int) - QUADRANTS[2]).max() < 30


def test_a_provider_without_webp_gets_png_or_else_a_background():
    result = compress_image(save(cutout(), "WEBP", lossless=True), provider="xai")
    assert (result.media_type, load(result.data).mode) == ("image/png", "RGBA")

    for ink, background in [(0, 255), (245, 0)]:
        image = noise(400, 240).point(lambda v: ink + v // 25).convert("RGBA")  # noqa: B023
        image.paste((0, 0, 0, 0), (200, 120, 400, 240))
        result = compress_image(save(image), provider="xai", threshold="30KB", target="25KB")
        assert result.media_type == "image/jpeg"
        assert corners(load(result.data))[3] == pytest.approx([background] * 3, abs=3)


def test_a_provider_sets_formats_and_tighter_limits():
    gif = pictures.animation("GIF")
    assert compress_image(gif, provider="anthropic").data == gif
    for provider in ("openai", "gemini", "vertex"):
        assert_colours(result := compress_image(gif, provider=provider))
        assert result.media_type in ("image/png", "image/webp")
    assert compress_image(quadrants(2048, 100), provider="bedrock").width == 2000


def test_a_click_maps_back_after_a_downscale():
    result = compress_image(quadrants(2560, 1600), max_edge=1568)
    assert (result.width, result.height, result.scale) == (1568, 980, 0.6125)
    assert result.to_original(784, 490) == (1280, 800)


@pytest.mark.parametrize("model", ["claude-sonnet-4-5", "claude-opus-5", "gpt-4o", "gpt-5-mini"])
def test_the_provider_will_not_resize_again(model):
    result = compress_image(quadrants(3840, 2160), model=model)
    assert seen_size(model, result.width, result.height) == (result.width, result.height)
    assert result.width > 1300
    assert result.to_original(result.width / 2, result.height / 2) == (1920, 1080)


def test_arrays_of_any_ordinary_type():
    pixels = np.asarray(quadrants())
    for array in (pixels, pixels / 255, pixels.astype(int), pixels.astype(np.uint16) * 257):
        assert_colours(compress_image(array))
    assert_colours(compress_image(pixels[::-1, ::-1]), QUADRANTS[::-1])
    assert_colours(compress_image(np.asarray(quadrants().convert("L"))[..., None]), GREYS)
    assert_colours(compress_image(np.ones((8, 8), bool)), 255)


def test_the_callers_image_is_left_alone():
    image = Image.open(pictures.BytesIO(save(quadrants(), "JPEG")))
    compress_image(image, max_edge=50)
    assert image.size == (400, 240)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (42, "not int"),
        ("", "a string must be"),
        ("https://example.com/a.png", "a string must be"),
        (np.zeros((3, 64, 64)), "shape"),
        (np.zeros((0, 4)), "shape"),
        (np.full((4, 4), 300), "0 to 255"),
        (np.full((4, 4), np.nan), "0 to 255"),
        (Image.new("RGB", (0, 4)), "0 x 4"),
        (pictures.raw_png(20_000, 20_000), "20,000 x 20,000"),
        (pictures.raw_png(1, 2_000_000), "on a side"),
    ],
    ids=range(10),
)
def test_what_cannot_be_used_is_refused_with_the_cause(given, cause):
    with pytest.raises(ImageError, match=cause):
        compress_image(given)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"provider": "antropic"}, "anthropic"),
        ({"target": "2MiB"}, "below"),
        ({"max_edge": 0}, "edge"),
    ],
)
def test_bad_options_are_named(options, cause):
    with pytest.raises(SettingsError, match=cause):
        compress_image(quadrants(), **options)


@pytest.mark.parametrize(
    "file",
    [b"", b"<svg/>", save(noise(300, 200))[:9000], save(noise(3000, 20), "JPEG")[:9000]],
    ids=["empty", "svg", "cut png", "cut jpeg"],
)
def test_undecodable_input_comes_back_with_a_warning(file, caplog):
    for result in (compress_image(file), compress_image(uri(file)), *tile_image(file)):
        assert (result.data, result.changed, result.scale) == (file, False, 1.0)
        assert result.warning in caplog.text


def test_two_processes_give_the_same_bytes(tmp_path):
    files = {"a.png": photo(2400, 600), "b.jpg": photo(2400, 600), "c.tiff": cutout()}
    for name, image in files.items():
        image.save(tmp_path / name)
    script = (
        "import hashlib, sys; from bytebudget import compress_image\n"
        "for path in sys.argv[1:]: print(hashlib.sha256(compress_image(path).data).hexdigest())"
    )
    paths = [tmp_path / name for name in files]
    theirs = subprocess.check_output([sys.executable, "-c", script, *paths], text=True).split()
    assert theirs == [hashlib.sha256(compress_image(path).data).hexdigest() for path in paths]


@pytest.mark.parametrize(
    ("size", "model", "width"),
    [((1440, 8570), None, 1440), ((2880, 6000), None, 2048), ((1440, 4000), "gpt-4o", 1365)],
)
def test_tiles_cover_a_tall_page_and_overlap(size, model, width):
    page = photo(300, 200).resize(size)
    tiles = tile_image(save(page, compress_level=1), model=model)
    assert (tiles[0].region[1], tiles[-1].region[3]) == (0, size[1])
    assert all(above.region[3] - below.region[1] >= 100 for above, below in pairwise(tiles))
    for tile in tiles:
        assert tile.width == width
        assert not compress_image(tile.data, model=model).changed
        assert tile.to_original(0, 0) == tile.region[:2]
        assert psnr(load(tile.data), page.crop(tile.region).resize((tile.width, tile.height))) > 35


def test_a_short_image_is_one_tile():
    file = save(quadrants())
    assert [tile.data for tile in tile_image(file)] == [file]


@pytest.mark.parametrize(
    ("options", "format"),
    [
        ({"provider": "anthropic"}, "webp"),
        ({"model": "claude-sonnet-4-5"}, "webp"),
        ({"model": "gpt-5.6"}, "webp"),
        ({"provider": "xai", "model": "gpt-5.6"}, "jpeg"),
        ({"provider": "llama-cpp"}, "jpeg"),
        ({}, "jpeg"),
    ],
    ids=str,
)
def test_the_lossy_step_uses_webp_where_that_is_known_to_pass(options, format):
    result = compress_image(save(pictures.photo(2400, 1500), compress_level=1), **options)
    assert (result.media_type, load(result.data).format) == (f"image/{format}", format.upper())


@pytest.mark.parametrize("options", [{}, {"model": "claude-sonnet-4-5"}, {"provider": "openai"}])
@pytest.mark.parametrize("mode", ["RGB", "P", "L"])
def test_a_screenshot_never_grows(mode, options):
    file = save(pictures.screenshot(2880, 1800, 2).convert(mode))
    assert compress_image(file, **options).bytes_after <= len(file)
