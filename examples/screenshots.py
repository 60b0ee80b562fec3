"""Retina screenshots of a made-up shop's admin pages, drawn so that no browser is needed."""

import io
import random
from functools import cache

from PIL import Image, ImageDraw, ImageFont

WORDS = """order customer total refund shipping invoice payment checkout basket discount address
pending delivered returned product review stock supplier margin weekly report"""
LIGHT = "#ffffff", "#f3f5f8", "#1f2328", "#0969da"
DARK = "#0d1117", "#1c2128", "#e6edf3", "#4493f8"


@cache
def screenshot(number: int) -> bytes:
    """A PNG of 2880x1800 and about 2 MB: a menu, a row of product photos and a table."""
    rng = random.Random(number)
    page, card, ink, link = DARK if number % 2 else LIGHT
    image = Image.new("RGB", (2880, 1800), page)
    draw = ImageDraw.Draw(image)

    def write(x: int, y: int, text: str | int, colour: str = ink, size: int = 28) -> None:
        if isinstance(text, int):  # that many words
            text = " ".join(rng.sample(WORDS.split(), text)).capitalize()
        draw.text((x, y), text, colour, font(size))

    draw.rectangle((0, 0, 440, 1800), card)
    draw.rectangle((0, 0, 2880, 96), "#2d2a5a")
    write(40, 28, "Shop admin", "white", 36)
    for y in range(140, 1300, 64):
        write(40, y, 2, link)
    write(500, 130, 3, size=56)
    for x in range(500, 2800, 585):
        draw.rounded_rectangle((x, 230, x + 555, 850), 20, card)
        image.paste(photo(rng, (515, 470)), (x + 20, 250))
        write(x + 20, 740, 2, link, 32)
        write(x + 20, 790, 3, size=24)
    for row, y in enumerate(range(890, 1800, 60)):
        draw.rectangle((500, y, 2810, y + 60), page if row % 2 else card)
        write(520, y + 14, f"#{rng.randrange(10_000, 99_999)}", link)
        write(740, y + 14, 4)
        write(1600, y + 14, 3)
        write(2560, y + 14, f"${rng.uniform(5, 900):.2f}")
    file = io.BytesIO()
    image.save(file, "PNG", compress_level=1)
    return file.getvalue()


@cache
def font(size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.load_default(size)


def photo(rng: random.Random, size: tuple[int, int]) -> Image.Image:
    """Broad colours with ever fainter detail on top, which compresses as a photograph does."""
    picture = Image.new("RGB", size)
    for side, strength in ((3, 1), (12, 0.25), (60, 0.12), (300, 0.06)):
        layer = Image.frombytes("RGB", (side, side), rng.randbytes(3 * side * side))
        picture = Image.blend(picture, layer.resize(size, Image.Resampling.BICUBIC), strength)
    return picture
