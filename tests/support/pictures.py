"""Pictures and documents for tests and benchmarks, drawn from a seed."""

import base64
import random
import struct
import zlib
from functools import cache
from io import BytesIO

import numpy as np
from PIL import Image, ImageDraw, ImageFont

QUADRANTS = [(220, 30, 30), (30, 180, 60), (40, 60, 220), (240, 220, 40)]


def save(image, format="PNG", **options):
    buffer = BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def load(file):
    image = Image.open(BytesIO(file))
    image.load()
    return image


def b64(file):
    return base64.b64encode(file).decode()


def uri(file, media_type="image/png"):
    return f"data:{media_type};base64,{b64(file)}"


def psnr(image, reference):
    """In decibels: higher is closer."""
    a, b = (np.asarray(each.convert("RGB"), np.float32) for each in (image, reference))
    return 10 * np.log10(255**2 / max(float(np.mean((a - b) ** 2)), 1e-6))


def quadrants(width=400, height=240):
    """Red and green above blue and yellow, so that any turn, mirror or colour shift shows."""
    image = Image.new("RGB", (2, 2))
    image.putdata(QUADRANTS)
    return image.resize((width, height), Image.Resampling.NEAREST)


def corners(image):
    """The colour in the middle of each quadrant."""
    image = image.convert("RGB")
    spots = [(image.width * x // 4, image.height * y // 4) for y in (1, 3) for x in (1, 3)]
    return np.array([image.getpixel(spot) for spot in spots], int)


def noise(width, height, seed=0, channels=3):
    pixels = np.random.default_rng(seed).integers(0, 256, (height, width, channels), np.uint8)
    return Image.fromarray(pixels)


@cache
def photo(width, height, seed=0):
    """Detail at every scale and a little grain, so that it compresses like a photograph."""
    rng = np.random.default_rng(seed)

    def layer(step, strength):
        coarse = rng.normal(0, strength, (height // step + 2, width // step + 2))
        smooth = Image.fromarray(coarse.astype(np.float32))
        return np.asarray(smooth.resize((width, height), Image.Resampling.BICUBIC))

    light = sum(layer(step, power) for step, power in [(256, 35), (64, 18), (16, 10), (4, 7)])
    planes = [125 + light + layer(200, 22) + layer(1, 2.5) for _ in range(3)]
    return Image.fromarray(np.stack(planes, axis=-1).clip(0, 255).astype(np.uint8))


@cache
def screenshot(width, height, zoom=1, seed=0):
    """A page of text with a side bar, and a photograph on each screenful."""
    rng = random.Random(seed)
    words = ["".join(rng.choices("etaoinshrdlucmfwyp", k=rng.randint(2, 9))) for _ in range(400)]
    image = Image.new("RGB", (width, height), "white")
    draw, font = ImageDraw.Draw(image), ImageFont.load_default(15 * zoom)
    side = width // 6
    draw.rectangle((0, 0, side, height), "#f0f2f5")
    draw.rectangle((0, 0, width, 44 * zoom), "#24292f")
    for y in range(60 * zoom, height, 24 * zoom):
        draw.text((16 * zoom, y), " ".join(rng.choices(words, k=2)), "#0969da", font)
        if rng.random() < 0.75:
            line = " ".join(rng.choices(words, k=rng.randint(2, max(2, width // zoom // 65))))
            draw.text((side + 32 * zoom, y), line, "#1f2328", font)
    for y in range(120 * zoom, height, 1000 * zoom):
        image.paste(photo(240 * zoom, 160 * zoom, seed + y), (width - 280 * zoom, y))
    return image


def animation(format):
    frames = [quadrants(), quadrants().rotate(180)]
    return save(frames[0], format, save_all=True, append_images=frames[1:], duration=100)


def raw_png(width, height, scanlines=b"", *, depth=8, colour=2, interlaced=False):
    """A PNG put together here, for the kinds that Pillow does not write."""

    def chunk(kind, body=b""):
        return struct.pack(f">I4s{len(body)}sI", len(body), kind, body, zlib.crc32(kind + body))

    header = struct.pack(">IIBBBBB", width, height, depth, colour, 0, 0, interlaced)
    chunks = chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(scanlines)) + chunk(b"IEND")
    return b"\x89PNG\r\n\x1a\n" + chunks


def _scanlines(pixels):
    return b"".join(b"\0" + row.tobytes() for row in pixels)


def deep_png(image):
    """With 16 bits a channel."""
    pixels = (np.asarray(image).astype(np.uint16) * 256 + 128).astype(">u2")
    return raw_png(*image.size, _scanlines(pixels), depth=16)


def interlaced_png(image):
    passes = [(0, 0, 8, 8), (4, 0, 8, 8), (0, 4, 4, 8), (2, 0, 4, 4), (0, 2, 2, 4), (1, 0, 2, 2)]
    pixels = np.asarray(image)
    lines = (_scanlines(pixels[y::dy, x::dx]) for x, y, dx, dy in [*passes, (0, 1, 1, 2)])
    return raw_png(*image.size, b"".join(lines), interlaced=True)


def wide_gamut_profile():
    """An ICC profile with the primaries of Display P3 and a gamma of 2.2."""

    def xyz(*values):
        return b"XYZ \0\0\0\0" + struct.pack(">3i", *(round(v * 65536) for v in values))

    white, curve = xyz(0.9642, 1, 0.8249), b"curv\0\0\0\0" + struct.pack(">IH2x", 1, 563)
    tags = {
        b"wtpt": white,
        b"rXYZ": xyz(0.5151, 0.2412, -0.0011),
        b"gXYZ": xyz(0.2920, 0.6922, 0.0419),
        b"bXYZ": xyz(0.1571, 0.0666, 0.7841),
    } | dict.fromkeys([b"rTRC", b"gTRC", b"bTRC"], curve)
    table, body, start = struct.pack(">I", len(tags)), b"", 132 + 12 * len(tags)
    for name, value in tags.items():
        table += struct.pack(">4sII", name, start + len(body), len(value))
        body += value
    head = struct.pack(">I4xI12s12x4s28x", start + len(body), 0x02100000, b"mntrRGB XYZ ", b"acsp")
    return (head + white[8:]).ljust(128, b"\0") + table + body


def heic(width=640, height=480):
    """The boxes that give a HEIC file's size, with no picture after them."""

    def box(kind, body):
        return struct.pack(">I4s", 8 + len(body), kind) + body

    size = box(b"iprp", box(b"ipco", box(b"ispe", struct.pack(">III", 0, width, height))))
    return box(b"ftyp", b"heic\0\0\0\0mif1heic") + box(b"meta", b"\0\0\0\0" + size)


def pdf(pages, password=None):
    from pypdf import PdfWriter

    writer, buffer = PdfWriter(), BytesIO()
    for _ in range(pages):
        writer.add_blank_page(612, 792)
    if password is not None:
        writer.encrypt(password, "owner")
    writer.write(buffer)
    return buffer.getvalue()
