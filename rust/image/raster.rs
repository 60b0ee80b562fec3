//! The steps that take most of a compression's time: reading a PNG, scaling, writing a PNG.
//!
//! Pixels are rows of 8-bit samples with 1 (grey), 3 (RGB) or 4 (RGBA) channels.

use std::error::Error;
use std::io::Cursor;

use fast_image_resize::images::{TypedImage, TypedImageRef};
use fast_image_resize::pixels::{U8, U8x3, U8x4};
use fast_image_resize::{PixelTrait, ResizeOptions, Resizer};
use png::{ColorType, DeflateCompression, Filter, Transformations};

pub type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;
pub type Size = (usize, usize);

/// About how much of the source is held at once: little enough to stay in the CPU's cache.
const BAND_BYTES: usize = 1 << 20;
/// How many pixels of the result the Lanczos filter reaches to each side.
const REACH: f64 = 3.0;

pub struct Png {
    pub pixels: Vec<u8>,
    pub profile: Option<Vec<u8>>,
    pub exif: Option<Vec<u8>>,
}

/// Reads a PNG's first frame at the size `to`. None for the rare kinds, left to Pillow.
pub fn read_png(file: &[u8], to: Size) -> Result<Option<Png>> {
    let mut decoder = png::Decoder::new(Cursor::new(file));
    decoder.set_transformations(Transformations::EXPAND | Transformations::STRIP_16);
    decoder.set_ignore_text_chunk(true);
    let mut reader = decoder.read_info()?;
    let (info, channels) = (reader.info(), reader.output_color_type().0.samples());
    if info.interlaced || channels == 2 {
        return Ok(None);
    }
    let from = (info.width as usize, info.height as usize);
    let profile = info.icc_profile.as_deref().map(Vec::from);
    let exif = info.exif_metadata.as_deref().map(Vec::from);
    let pixels = scale(channels, from, to, |rows| {
        let row = reader.next_row()?.ok_or("the PNG is cut short")?;
        rows.extend_from_slice(row.data());
        Ok(())
    })?;
    Ok(Some(Png {
        pixels,
        profile,
        exif,
    }))
}

pub fn resize(pixels: &[u8], from: Size, to: Size) -> Result<Vec<u8>> {
    let channels = channels(pixels, from)?;
    let mut source = pixels.chunks(from.0 * channels);
    scale(channels, from, to, |rows| {
        rows.extend_from_slice(source.next().ok_or("too few rows")?);
        Ok(())
    })
}

/// Filtering helps photographs, and hinders text, whose glyphs repeat exactly without it.
pub fn write_png(pixels: &[u8], size: Size, filtered: bool) -> Result<Vec<u8>> {
    let mut file = Vec::new();
    let mut encoder = png::Encoder::new(&mut file, size.0.try_into()?, size.1.try_into()?);
    encoder.set_color(match channels(pixels, size)? {
        1 => ColorType::Grayscale,
        3 => ColorType::Rgb,
        _ => ColorType::Rgba,
    });
    encoder.set_deflate_compression(DeflateCompression::Level(2));
    encoder.set_filter(if filtered {
        Filter::Adaptive
    } else {
        Filter::NoFilter
    });
    let mut writer = encoder.write_header()?;
    writer.write_image_data(pixels)?;
    writer.finish()?;
    Ok(file)
}

fn channels(pixels: &[u8], size: Size) -> Result<usize> {
    let area = size.0.saturating_mul(size.1);
    let fits = |channels: &usize| area > 0 && area.checked_mul(*channels) == Some(pixels.len());
    Ok([1, 3, 4]
        .into_iter()
        .find(fits)
        .ok_or("the pixels do not match the size")?)
}

/// Scales the rows that `pull` appends, one a call, and drops an alpha channel that is all opaque.
///
/// It works band by band: a whole screenshot is tens of megabytes, and touching that much fresh
/// memory costs as much as scaling it.
fn scale(
    channels: usize,
    from: Size,
    to: Size,
    mut pull: impl FnMut(&mut Vec<u8>) -> Result<()>,
) -> Result<Vec<u8>> {
    if to.0 == 0 || to.1 == 0 || to.0 > from.0 || to.1 > from.1 {
        return Err("a picture can only be scaled down, and not to nothing".into());
    }
    let (stride, ratio) = (from.0 * channels, from.1 as f64 / to.1 as f64);
    let band = ((BAND_BYTES as f64 / stride as f64 / ratio) as usize).max(32);
    let resize = match channels {
        1 => resize_band::<U8>,
        3 => resize_band::<U8x3>,
        _ => resize_band::<U8x4>,
    };
    let mut resizer = Resizer::new();
    let (mut pixels, mut scaled) = (Vec::with_capacity(to.0 * to.1 * channels), Vec::new());
    let (mut window, mut window_top) = (Vec::new(), 0);
    let mut transparent = false;

    for top in (0..to.1).step_by(band) {
        let rows = band.min(to.1 - top);
        let (start, end) = (top as f64 * ratio, (top + rows) as f64 * ratio);
        let first = (start - REACH * ratio - 1.0).max(0.0) as usize;
        let last = ((end + REACH * ratio + 2.0) as usize).min(from.1);
        window.drain(..(first - window_top) * stride);
        window_top = first;
        while window.len() < (last - first) * stride {
            pull(&mut window)?;
            if channels == 4 && !transparent && !opaque(&window[window.len() - stride..]) {
                transparent = true;
                pixels = with_alpha(&pixels);
            }
        }

        let (height, offset) = ((last - first) as f64, start - first as f64);
        let options = ResizeOptions::new()
            .crop(
                0.0,
                offset,
                from.0 as f64,
                (end - start).min(height - offset),
            )
            .use_alpha(transparent);
        scaled.resize(to.0 * rows * channels, 0);
        resize(
            &mut resizer,
            &window,
            (from.0, last - first),
            &mut scaled,
            (to.0, rows),
            &options,
        )?;
        if channels == 4 && !transparent {
            append_without_alpha(&mut pixels, &scaled);
        } else {
            pixels.extend_from_slice(&scaled);
        }
    }
    Ok(pixels)
}

fn resize_band<P: PixelTrait>(
    resizer: &mut Resizer,
    source: &[u8],
    from: Size,
    result: &mut [u8],
    to: Size,
    options: &ResizeOptions,
) -> Result<()> {
    let source = TypedImageRef::<P>::from_buffer(from.0.try_into()?, from.1.try_into()?, source)?;
    let mut result = TypedImage::<P>::from_buffer(to.0.try_into()?, to.1.try_into()?, result)?;
    Ok(resizer.resize_typed(&source, &mut result, options)?)
}

fn opaque(rgba: &[u8]) -> bool {
    let pixels = rgba.as_chunks::<4>().0.iter();
    pixels.fold(u32::MAX, |all, pixel| all & u32::from_le_bytes(*pixel)) >> 24 == 0xFF
}

fn with_alpha(rgb: &[u8]) -> Vec<u8> {
    let pixels = rgb.as_chunks::<3>().0.iter();
    pixels.flat_map(|&[r, g, b]| [r, g, b, 0xFF]).collect()
}

fn append_without_alpha(rgb: &mut Vec<u8>, rgba: &[u8]) {
    let pixels = rgba.as_chunks::<4>().0.iter();
    rgb.extend(pixels.flat_map(|&[r, g, b, _]| [r, g, b]));
}
