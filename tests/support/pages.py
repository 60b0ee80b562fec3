"""Screenshots that Chromium takes of made-up web pages, and what tesseract reads in them."""

import html
import os
import random
import re
import shutil
import subprocess
from collections import Counter
from functools import cache
from pydoc_data.topics import topics

from playwright.sync_api import sync_playwright

from tests.support.pictures import photo, save, uri

CHROMIUM, TESSERACT = shutil.which("chromium"), shutil.which("tesseract")
RETINA, FULL_HD = (2880, 1800), (1920, 1080)

STYLE = """
body { margin: 0; font: 14px/1.5 "Liberation Sans"; color: var(--ink); background: var(--page) }
.light { --ink: #1f2328; --faint: #656d76; --page: #fff; --card: #f6f8fa; --link: #0969da }
.dark { --ink: #e6edf3; --faint: #8d96a0; --page: #0d1117; --card: #1c2128; --link: #4493f8 }
header { display: flex; gap: 28px; padding: 14px 24px; color: #fff;
         background: linear-gradient(100deg, #24292f, #3b2f80) }
nav { float: left; width: 190px; padding: 16px; height: 100vh; background: var(--card) }
nav a { display: block; padding: 5px 0 } a { color: var(--link) }
main { margin-left: 222px; padding: 4px 28px } small { color: var(--faint); font-size: 12px }
img { display: block; width: 100%; height: 190px; object-fit: cover; border-radius: 8px }
.hero { height: 340px } .grid { display: grid; grid-template-columns: repeat(4, 1fr); gap: 20px }
.card { padding: 12px; border-radius: 10px; background: var(--card); box-shadow: 0 2px 8px #0003 }
article { display: grid; grid-template-columns: 2fr 1fr; gap: 28px }
table { width: 100%; border-collapse: collapse; font-size: 13px; margin-top: 16px }
td { padding: 5px 10px; border-bottom: 1px solid #8884 }
tr:nth-child(odd) { background: var(--card) }
b.up { color: #2da44e } b.down { color: #e5534b }
"""


@cache
def sentences():
    """Python's own help texts, which every machine that runs these tests has."""
    text = " ".join(" ".join(topics[name] for name in sorted(topics)).split())
    return re.findall(r"(?<=\. )[A-Z][a-z ,]{40,200}\.", text)


def page(number):
    rng = random.Random(number)

    def prose(count):
        return html.escape(" ".join(rng.choices(sentences(), k=count)))

    def words(count):
        return " ".join(rng.sample(re.findall("[a-z]{4,}", prose(8)), count)).capitalize()

    def picture(width=640, height=400, kind=""):
        file = save(photo(width, height, rng.randrange(24)), "JPEG", quality=88)
        return f'<img class="{kind}" src="{uri(file, "image/jpeg")}">'

    def row():
        change = rng.uniform(-9, 9)
        cells = (
            f"<a>#{rng.randrange(10_000, 99_999)}</a>",
            words(3),
            f"<small>{words(4)}</small>",
            f"2026-{rng.randint(1, 12):02}-{rng.randint(1, 28):02}",
            f"${rng.uniform(5, 9000):,.2f}",
            f'<b class="{"up" if change > 0 else "down"}">{change:+.1f}%</b>',
        )
        return "<tr><td>" + "<td>".join(cells)

    def cards(count):
        each = (
            f"<div class=card>{picture()}<h3><a>{words(2)}</a></h3>{prose(1)}"
            f"<p><small>{words(3)}</small></div>"
            for _ in range(count)
        )
        return f"<div class=grid>{''.join(each)}</div>"

    def table(rows):
        return f"<table>{''.join(row() for _ in range(rows))}</table>"

    def article(paragraphs):
        text = "".join(f"<p>{prose(4)} <a>{words(3)}</a>" for _ in range(paragraphs))
        aside = "".join(f"{picture()}<p><small>{prose(1)}</small></p>" for _ in range(4))
        return f"<article><div>{text}</div><div>{aside}</div></article>"

    layouts = (
        lambda: article(14),
        lambda: cards(4) + table(24),
        lambda: cards(12),
        lambda: picture(1800, 520, "hero") + article(8),
        lambda: table(34),
    )
    return (
        f"<style>{STYLE}</style><body class={'dark' if number % 2 else 'light'}>"
        f"<header>{''.join(f'<span>{words(1)}</span>' for _ in range(7))}</header>"
        f"<nav>{''.join(f'<a>{words(2)}</a>' for _ in range(18))}</nav>"
        f"<main><h1>{words(4)}</h1>{layouts[number % len(layouts)]()}</main>"
    )


_taken = {RETINA: [], FULL_HD: []}


def screenshots(count, size=RETINA):
    """PNG files. Ten in a row cover each layout, light and dark."""
    files, zoom = _taken[size], 2 if size == RETINA else 1
    if len(files) < count:
        with sync_playwright() as playwright:
            browser = playwright.chromium.launch(executable_path=CHROMIUM)
            viewport = {"width": size[0] // zoom, "height": size[1] // zoom}
            tab = browser.new_page(viewport=viewport, device_scale_factor=zoom)
            for number in range(len(files), count):
                tab.set_content(page(number))
                files.append(tab.screenshot())
    return files[:count]


def words_in(image):
    """Tesseract wants larger letters than a screen has, so it reads the image at twice the size."""
    if image.width < 2000:
        image = image.resize((2 * image.width, 2 * image.height))
    read = subprocess.run(
        [TESSERACT, "-", "-", "--psm", "11"],
        input=save(image.convert("RGB"), "PPM"),
        capture_output=True,
        check=True,
        env=os.environ | {"OMP_THREAD_LIMIT": "1"},
    )
    return Counter(re.findall(r"\w{3,}", read.stdout.decode()))
