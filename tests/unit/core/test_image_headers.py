import base64
import random
import struct
import subprocess
import sys
import textwrap

import pytest
from bytebudget._media.header import base64_length, file_bytes, read_header
from PIL import Image

from tests.support.pictures import animation, b64, heic, noise, quadrants, save, uri


def uneven(file):
    rng, text = random.Random(0), b64(file)
    cuts = [0, *sorted(rng.sample(range(len(text)), len(text) // 50)), len(text)]
    return "\n".join(text[a:b] for a, b in zip(cuts, cuts[1:]))  # noqa: B905, RUF007


FORMS = {
    "bytes": lambda file: file,
    "bare": b64,
    "uri": uri,
    "uri with a name": lambda file: f"DATA:image/png;name=café.png;base64,{b64(file)}",
    "url-safe": lambda file: base64.urlsafe_b64encode(file).decode().rstrip("="),
    "mime": lambda file: base64.encodebytes(file).decode(),
    "crlf": lambda file: "\r\n".join(textwrap.wrap(b64(file), 64)),
    "uneven": uneven,
}
PICTURE = noise(67, 45)
FILES = {
    "png": save(PICTURE),
    "jpeg": save(PICTURE, "JPEG"),
    "jpeg progressive": save(PICTURE, "JPEG", progressive=True, comment=b"\xff\xc0" * 3000),
    "jpeg with filler": save(PICTURE, "JPEG").replace(b"\xff\xdb", b"junk\xff\xff\xdb", 1),
    "gif": save(PICTURE, "GIF"),
    "gif looping one frame": save(PICTURE, "GIF", loop=0),
    "webp": save(PICTURE, "WEBP"),
    "webp lossless": save(PICTURE, "WEBP", lossless=True),
    "webp with alpha": save(noise(67, 45, channels=4), "WEBP"),
    "bmp": save(PICTURE, "BMP"),
    "bmp top-down": save(PICTURE, "BMP").replace(struct.pack("<i", 45), struct.pack("<i", -45), 1),
    "tiff": save(PICTURE, "TIFF"),
    "heic": heic(67, 45),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", FILES)
def test_every_format_in_every_form(name, form):
    data = FORMS[form](FILES[name])
    header = read_header(data)
    assert header.media_type == f"image/{name.split()[0]}"
    assert (header.width, header.height, header.bytes) == (67, 45, len(FILES[name]))
    assert header.complete
    assert not header.animated
    assert file_bytes(data) == FILES[name]


@pytest.mark.parametrize("format", ["GIF", "WEBP", "PNG"])
def test_animations_are_told_from_stills(format):
    assert read_header(b64(animation(format))).animated


@pytest.mark.parametrize("name", ["png", "jpeg", "gif", "webp"])
def test_a_file_cut_short_is_incomplete(name):
    for cut in (1, 2, 3, 200):
        assert not read_header(b64(FILES[name][:-cut])).complete


@pytest.mark.parametrize(
    "data",
    [
        "",
        b"",
        "data:image/png;base64,",
        "data:image/svg+xml,<svg/>",
        "\ud800 图片",
        b64(b"<html><body>Not found</body></html>"),
        b"BMW makes cars, and this is not a bitmap",
        FILES["png"].replace(b"\r\n", b"\n"),
        FILES["png"][:20],
    ],
    ids=range(9),
)
def test_what_is_no_picture_has_no_header(data):
    assert read_header(data) is None


def test_length_is_that_of_the_base64_payload():
    for size in range(7):
        file = b"x" * size
        assert {base64_length(data) for data in (file, b64(file), uri(file))} == {len(b64(file))}


def test_damaged_files_read_the_same_in_base64_as_raw():
    def facts(header):
        return header and (repr(header), header.animated, header.complete, header.bytes)

    rng = random.Random(1)
    files = [*FILES.values(), animation("GIF"), save(Image.new("RGB", (16, 16)), "ICO")]
    for _ in range(5000):
        file = bytearray(rng.choice(files)[: rng.choice([30, 300, 30_000])])
        for _ in range(rng.randint(1, 4)):
            file[rng.randrange(min(len(file), 200))] = rng.choice([0, 255, rng.randrange(256)])
        assert facts(read_header(b64(file))) == facts(read_header(bytes(file)))


def test_header_checks_load_no_heavy_library():
    script = f"""
import sys
from bytebudget._media import compress, faults, pdf, header, remote, repair
from bytebudget._config.settings import Settings
data = {uri(save(quadrants()))!r}
assert not compress.compress_image(data).changed
fault = faults.diagnose(data, header.read_header(data), "image/gif", Settings())
assert repair.repair_image(data, fault)
assert not {{"PIL", "numpy", "pypdf", "httpx2"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
