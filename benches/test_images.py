"""Compression against plain Pillow and libvips, each making a JPEG at quality 80 of our size.

Quality is PSNR against the original scaled with Lanczos and not compressed. For the same table on
pillow-simd, run `.ci/pillow-simd benches/test_images.py`.
"""

from io import BytesIO
from statistics import geometric_mean

import PIL
import pytest
import pyvips
from bytebudget import compress_image
from bytebudget._config.presets import preset_settings
from bytebudget._config.settings import Settings
from bytebudget._media.faults import diagnose
from bytebudget._media.header import read_header
from PIL import Image

from tests.support.pictures import load, photo, psnr, save, screenshot, uri

SIMD = ".post" in PIL.__version__
PILLOW = "pillow-simd" if SIMD else "Pillow"
INPUTS = {
    "retina screenshot": lambda: save(screenshot(3456, 2234, zoom=2)),
    "retina screenshot with alpha": lambda: save(screenshot(3456, 2234, zoom=2).convert("RGBA")),
    "full-HD photographic PNG": lambda: save(photo(1920, 1080)),
    "tall page": lambda: save(screenshot(1440, 8570)),
    "12 MP JPEG": lambda: save(photo(4000, 3000), "JPEG", quality=90),
}

pyvips.cache_set_max(0)


def with_pillow(file, size):
    image = Image.open(BytesIO(file))
    image.draft("RGB", size)
    image = image if image.mode == "RGB" else image.convert("RGB")
    return save(image.resize(size, Image.Resampling.LANCZOS), "JPEG", quality=80)


def with_libvips(file, size):
    image = pyvips.Image.thumbnail_buffer(file, size[0], height=size[1], size="force")
    return image.jpegsave_buffer(Q=80)


@pytest.fixture(scope="module")
def gains():
    """By input: how many times faster we are than each peer, and our PSNR less Pillow's."""
    return {}


@pytest.mark.parametrize("name", INPUTS)
def test_compression(name, race, targets, gains):
    file = INPUTS[name]()
    ours = compress_image(file)
    size = ours.width, ours.height
    seconds = race(
        lambda: compress_image(file),
        pillow=lambda: with_pillow(file, size),
        libvips=lambda: with_libvips(file, size),
        rounds=9,
    )
    ideal = load(file).convert("RGB").resize(size, Image.Resampling.LANCZOS)
    outputs = {
        "ours": ours.data,
        "pillow": with_pillow(file, size),
        "libvips": with_libvips(file, size),
    }
    quality = {who: psnr(load(output), ideal) for who, output in outputs.items()}
    for who, label in [
        ("ours", f"ours ({ours.media_type})"),
        ("pillow", PILLOW),
        ("libvips", "libvips"),
    ]:
        facts = f"{len(outputs[who]) // 1000} KB, {quality[who]:.1f} dB"
        targets.note(f"{name}: {label}, {facts}", seconds[who] * 1000, " ms")

    speedups = (seconds[peer] / seconds["ours"] for peer in ("pillow", "libvips"))
    gains[name] = (*speedups, quality["ours"] - quality["pillow"])
    if len(gains) == len(INPUTS):
        pillow, libvips, decibels = zip(*gains.values(), strict=True)
        if SIMD:  # The targets are for the default install.
            targets.note("compress_image, against pillow-simd", geometric_mean(pillow), "×")
            return
        targets.at_least(
            "compress_image, against Pillow", geometric_mean(pillow), 2, "×", reached=4.8
        )
        targets.at_least(
            "compress_image, against libvips", geometric_mean(libvips), 1.5, "×", reached=1.75
        )
        targets.at_least("compress_image, worst PSNR less Pillow's", min(decibels), -1, " dB")


def test_an_image_that_needs_nothing(race, targets):
    data = uri(save(photo(1920, 1080), "JPEG", quality=98), "image/jpeg")
    settings = Settings(**preset_settings("anthropic"))
    assert compress_image(data).data_uri is data
    seconds = race(
        lambda: compress_image(data).data_uri,
        guard=lambda: diagnose(data, read_header(data), "image/jpeg", settings),
        calls=1000,
    )
    targets.at_most(
        "an image that needs nothing, compress_image", seconds["ours"] * 1e6, 100, " µs"
    )
    targets.at_most("an image that needs nothing, in the guard", seconds["guard"] * 1e6, 100, " µs")
