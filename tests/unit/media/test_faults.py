import base64
import random
from concurrent.futures import ThreadPoolExecutor
from math import ceil

import numpy as np
import pytest
from bytebudget._config.presets import preset_settings
from bytebudget._config.settings import Settings
from bytebudget._media import decode
from bytebudget._media.faults import diagnose, shrink, suspect
from bytebudget._media.header import base64_length, file_bytes, read_header
from bytebudget._media.work import Batch
from PIL import Image

from tests.support import pictures
from tests.support.pictures import b64, load, noise, photo, quadrants, save, uri

PNG = save(photo(300, 200))
FLAT_PNG = save(pictures.screenshot(800, 600))
JPEG = save(photo(300, 200), "JPEG")


def repair_image(data, fault):
    return Batch.of([(data, fault)]).repaired()[0]


def provider(name, **more):
    return Settings(**preset_settings(name) | more)


def fault_of(data, settings=None, label=None, **options):
    return diagnose(data, read_header(data), label, settings or Settings(), **options)


def repaired(data, reason, settings=None, label=None, **options):
    """Mends, and checks what holds for every repair."""
    fault = fault_of(data, settings, label, **options)
    assert fault.reason == reason
    result = repair_image(data, fault)
    image = load(file_bytes(result.data))
    assert image.size == (result.width, result.height)
    assert image.get_format_mimetype() == result.media_type
    assert base64_length(result.data) <= fault.planned
    assert fault_of(result.data, settings, result.media_type, **options) is None
    return result


def test_a_good_image_has_no_fault_however_large():
    assert fault_of(uri(save(quadrants(4000, 3000))), provider("anthropic"), "image/png") is None


def test_off_finds_nothing():
    assert fault_of("", Settings(images="off"), "image/png") is None


@pytest.mark.parametrize("label", ["image/png", "image/jpg", "application/octet-stream", ""])
def test_a_wrong_label_is_corrected_and_the_file_kept(label):
    assert repaired(uri(JPEG, label), "label", label=label).data == uri(JPEG, "image/jpeg")
    for data in (JPEG, b64(JPEG)):
        result = repaired(data, "label", label=label)
        assert result.data is data
        assert result.changed


def test_a_result_has_the_form_of_its_input():
    bmp = save(quadrants(), "BMP")
    file = repaired(bmp, "format").data
    assert repaired(b64(bmp), "format").data == b64(file)
    assert repaired(base64.encodebytes(bmp).decode(), "format").data == b64(file)
    assert repaired(uri(bmp, "image/bmp"), "format").data == uri(file, "image/jpeg")


def test_a_format_is_converted_only_where_it_is_refused():
    webp, gif = save(quadrants(), "WEBP"), pictures.animation("GIF")
    assert repaired(webp, "format", provider("xai")).scale == 1
    assert repaired(gif, "format", provider("openai")).scale == 1
    assert fault_of(save(quadrants(), "GIF"), provider("openai")) is None
    assert fault_of(gif, provider("anthropic")) is None
    assert fault_of(save(quadrants(), "BMP"), provider("moonshot")) is None


def test_formats_that_we_cannot_read_are_left_to_a_host_that_may():
    heic = pictures.heic(4032, 3024)
    for settings in (Settings(), Settings(images="compress"), provider("gemini")):
        assert fault_of(heic, settings, "image/heif") is None
    assert not repair_image(heic, suspect(heic, read_header(heic))).changed
    assert fault_of(b"\xff\x0a and so on", label="image/jxl") is None
    assert fault_of(b"", label="image/heic").reason == "corrupt"
    assert repair_image(heic, fault_of(heic, provider("anthropic"))) is None


def test_the_byte_cap_counts_base64():
    file = save(noise(1500, 1000), "JPEG", quality=95)
    file += b"\0" * (3_932_161 - len(file))
    settings = Settings(max_image_bytes=5 * 2**20)
    assert fault_of(file[:-1], settings).reason != "bytes"
    assert repaired(file, "bytes", settings).scale == 1


def test_quality_goes_before_dimensions():
    file = save(noise(400, 300))
    assert repaired(file, "bytes", Settings(max_image_bytes=65_520)).scale == 1
    assert 0.5 < repaired(file, "bytes", Settings(max_image_bytes=25_000)).scale < 1


def test_what_is_hard_to_compress_is_still_scaled_only_as_the_cap_demands():
    translucent = save(noise(500, 500, channels=4))
    result = repaired(translucent, "pixels", Settings(max_image_edge=490))
    assert (result.media_type, result.width) == ("image/webp", 490)
    pattern = Image.fromarray(np.tile(np.asarray(noise(16, 16)), (40, 40, 1)))
    assert repaired(save(pattern, "BMP"), "format", Settings(max_image_bytes=60_000)).scale == 1


def test_metadata_padding_is_stripped():
    file = save(quadrants(64, 64), exif=b"Exif\0\0" + b"x" * 800_000)
    result = repair_image(file, shrink(file, read_header(file), Settings(), 500_000))
    assert (len(result.data) < 2000, result.scale) == (True, 1)


def test_a_tall_screenshot_is_scaled_just_to_the_cap():
    file = save(pictures.screenshot(1440, 8570), compress_level=1)
    result = repaired(file, "pixels", provider("anthropic"))
    assert (result.width, result.height, result.scale) == (1344, 8000, 8000 / 8570)
    assert fault_of(file, provider("anthropic")).planned < 4 * base64_length(result.data)


def test_the_pixel_cap_tightens_with_the_count():
    file = save(quadrants(4832, 2756), compress_level=1)
    assert fault_of(file, provider("bedrock")) is None
    assert repaired(file, "pixels", provider("bedrock"), edge=2000).width == 2000


def test_the_limit_in_patches():
    result = repaired(save(Image.new("L", (5444, 6200)), "JPEG"), "pixels", provider("openai"))
    assert 29_600 < ceil(result.width / 32) * ceil(result.height / 32) <= 30_000


def test_compress_mode_applies_the_rule_to_every_image():
    settings = Settings(images="compress")
    assert fault_of(PNG, settings) is None
    wide = repaired(save(quadrants(3000, 1000)), "compress", settings)
    assert (wide.media_type, wide.width) == ("image/png", 2048)
    heavy = repaired(save(noise(1500, 1000), compress_level=0), "compress", settings)
    assert (heavy.scale, len(heavy.data) <= settings.image_target) == (1, True)


@pytest.mark.parametrize(
    "file",
    [b"", b"<html>Not found</html>", b"<svg/>", pictures.raw_png(50_000, 50_000)],
    ids=["empty", "html", "svg", "past the pixel limit"],
)
def test_corrupt_images_need_no_work(file):
    for data in (file, uri(file)):
        header = read_header(data)
        faults = [fault_of(data), suspect(data, header), shrink(data, header, Settings(), 9000)]
        for fault in faults:
            assert (fault.reason, repair_image(data, fault)) == ("corrupt", None)


@pytest.mark.parametrize("file", [PNG, FLAT_PNG, JPEG, save(photo(300, 200), "GIF")], ids=range(4))
def test_padding_is_left_and_a_cut_is_found(file):
    padded, cut = uri(file + b"\0" * 50), uri(file[: len(file) // 2])
    result = repair_image(padded, fault_of(padded))
    assert not result.changed
    assert repair_image(padded, fault_of(padded, label="image/bmp")).changed
    assert repair_image(cut, fault_of(cut)) is None


@pytest.mark.parametrize("png", [PNG, FLAT_PNG], ids=["photo", "screenshot"])
def test_a_png_that_lacks_only_its_trailer_is_written_again(png):
    assert repaired(png[:-12], "suspect").scale == 1


def test_a_refusal_makes_us_look_inside():
    damaged = b64(PNG[:5000] + b"\0" * 100 + PNG[5100:])
    garbled = b64(PNG)[:5000] + "[...]..." + b64(PNG)[5008:]
    for data in (damaged, garbled):
        assert fault_of(data) is None
        assert repair_image(data, suspect(data, read_header(data))) is None
    assert not repair_image(PNG, suspect(PNG, read_header(PNG))).changed


@pytest.mark.parametrize("png", [PNG, FLAT_PNG], ids=["photo", "screenshot"])
def test_a_refusal_finds_a_bad_checksum_at_the_very_end(png):
    file = png[:-16] + b"\0" * 4 + png[-12:]
    assert repair_image(file, suspect(file, read_header(file))) is None


def test_a_refusal_tidies_base64_with_line_breaks():
    data = base64.encodebytes(PNG).decode()
    assert fault_of(data) is None
    result = repair_image(data, suspect(data, read_header(data)))
    assert (result.data, result.changed) == (b64(PNG), True)


def test_shrinking_meets_any_plan_or_gives_up():
    for planned in (100_000, 10_000, 3000):
        fault = shrink(PNG, read_header(PNG), Settings(), planned)
        assert base64_length(repair_image(PNG, fault).data) <= fault.planned <= planned
    for planned in (300, 0, -5):
        assert repair_image(PNG, shrink(PNG, read_header(PNG), Settings(), planned)) is None


def test_an_image_is_processed_once(monkeypatch):
    calls, real = [], decode.decode
    monkeypatch.setattr(decode, "decode", lambda *args: calls.append(1) or real(*args))
    file = save(noise(500, 500, seed=99), "BMP")
    assert fault_of(b64(file))
    assert not calls
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: repair_image(b64(file), fault_of(b64(file))), range(8)))
    assert all(result.data is results[0].data for result in results)
    assert len(calls) == 1


def test_damage_never_raises_and_never_passes_the_plan():
    rng = random.Random(2)
    files = [save(photo(90, 70), format) for format in ("PNG", "JPEG", "GIF", "WEBP", "BMP")]
    files += [save(photo(90, 70), "TIFF"), save(photo(90, 70), "ICO")]
    survivors = 0
    for _ in range(500):
        file = bytearray(rng.choice(files))
        file[rng.randrange(rng.choice([60, len(file)]))] ^= 1 << rng.randrange(8)
        data = b64(file[: rng.choice([None, None, -40])])
        settings = Settings(max_image_bytes=rng.choice([None, 3000]), max_image_edge=80)
        fault = fault_of(data, settings) or suspect(data, read_header(data))
        if result := repair_image(data, fault):
            survivors += 1
            assert base64_length(result.data) <= fault.planned
    assert 100 < survivors < 450
