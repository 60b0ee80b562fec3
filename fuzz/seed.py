"""Writes each target's first inputs, from the tests' own samples."""

from pathlib import Path

from PIL import Image

from tests.support.pictures import animation, heic, quadrants, save, uri
from tests.support.wires import WIRES
from tests.unit.rejections.test_classify import WORDINGS

small = quadrants().resize((40, 24))
pngs = [save(small.convert(mode), "PNG") for mode in ("1", "L", "P", "RGB", "RGBA", "I;16")]
pngs += [save(Image.new(mode, (200, 200), "teal"), "PNG") for mode in ("RGB", "RGBA")]
files = [save(small, kind) for kind in ("JPEG", "GIF", "WEBP", "BMP", "TIFF", "ICO", "AVIF")]
files += [*pngs, heic(), *map(animation, ("PNG", "GIF", "WEBP"))]
errors = [line.split("|", 2)[2].strip() for line in WORDINGS.splitlines() if "|" in line]

SEEDS = {
    "json": [wire.dumps(wire.request(wire.agent(2, 300, task="é\n😀"))) for wire in WIRES]
    + [b'{"a": [{"data": "\0"}, "\\ud83d", -1.5e3, 12345678901234567890123]}'],
    "scan": [bytes([width]) + '"a"\n中文 😀'.encode() * 200 for width in range(3)],
    "base64": [uri(pngs[0]).encode()],
    "header": files,
    "png": pngs,
    "classify": [error.encode() for error in errors],
}

for target, seeds in SEEDS.items():
    folder = Path(__file__).parent / "corpus" / target
    folder.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(seeds):
        (folder / f"seed-{number}").write_bytes(seed)
