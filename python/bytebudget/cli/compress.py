"""`bytebudget compress`"""

import sys
from itertools import count
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from bytebudget._config.settings import show_size
from bytebudget._media.compress import Options, compress_image
from bytebudget.cli.output import AsJson, print_json, with_progress
from bytebudget.console.display import printable
from bytebudget.errors import ImageError


def compress(
    files: Annotated[list[Path], Parameter(negative=())],
    /,
    *,
    out: Path | None = None,
    provider: str | None = None,
    model: str | None = None,
    max_edge: int | None = None,
    threshold: str | None = None,
    target: str | None = None,
    json: AsJson = False,
) -> None:
    """Write a copy of each image that is small enough to send to a model.

    A copy of shot.png is named shot.small.png or shot.small.jpg.
    No file is ever overwritten. An image that needs nothing gets no copy, and neither does one
    that breaks no limit and would not get smaller.

    Example: bytebudget compress screenshots/*.png --provider anthropic --out small

    Args:
        files: The images.
        out: The folder for the copies. By default each goes beside its original.
        provider: Keep to this provider's formats and limits.
        model: Give a size that this model's provider will not shrink again.
        max_edge: The longest side in pixels; 2048 by default.
        threshold: A file up to this size is small enough; 1.5MiB by default.
        target: What a larger one is compressed to; 1.2MiB by default.
    """
    options = Options(
        provider=provider, model=model, max_edge=max_edge, threshold=threshold, target=target
    )
    reports = [_compress_file(file, out, options) for file in with_progress(files, "Compressing")]
    if json:
        print_json(reports)
    else:
        for report in reports:
            print(printable(_describe(report)), file=sys.stderr if "error" in report else None)
    if any("error" in report for report in reports):
        sys.exit(1)


def _compress_file(file: Path, out: Path | None, options: Options) -> dict[str, Any]:
    try:
        image = compress_image(file, **options)
        if image.warning and not image.changed:
            raise ImageError(image.warning)
        suffix = image.media_type.removeprefix("image/").replace("jpeg", "jpg")
        copy = _write(out or file.parent, file.stem, suffix, image.data) if image.changed else None
    except (ImageError, OSError) as error:
        return {"file": str(file), "error": str(error)}
    fields = ("media_type", "width", "height", "scale", "bytes_before", "bytes_after", "warning")
    facts = {name: getattr(image, name) for name in fields}
    return {"file": str(file), "output": copy and str(copy), **facts}


def _write(folder: Path, stem: str, suffix: str, data: bytes) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    for number in count(1):
        path = folder / f"{stem}.small{f'-{number}' if number > 1 else ''}.{suffix}"
        try:
            with path.open("xb") as file:
                file.write(data)
            break
        except FileExistsError:
            continue
    return path


def _describe(report: dict[str, Any]) -> str:
    if "error" in report:
        return f"{report['file']}: {report['error']}"
    before = f"{report['file']}: {show_size(report['bytes_before'])}"
    if not report["output"]:
        return f"{before}, needs nothing"
    after = f"{show_size(report['bytes_after'])}, {report['width']}x{report['height']}"
    warning = f" ({report['warning']})" if report["warning"] else ""
    return f"{before} -> {after}, {report['output']}{warning}"
