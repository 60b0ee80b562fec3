//! Scales a picture down while it is still being decoded.
//!
//! It works band by band, since touching a screenshot's tens of megabytes of fresh memory costs
//! as much as scaling them, and on a second thread, since decoding takes as long and is serial.
//! The bands depend on the sizes alone, so the result does not depend on timing.

use std::sync::mpsc::sync_channel;
use std::thread;

use fast_image_resize::images::{TypedImage, TypedImageRef};
use fast_image_resize::pixels::{U8, U8x3, U8x4};
use fast_image_resize::{FilterType, PixelTrait, ResizeAlg, ResizeOptions, Resizer};

use crate::raster::{Raster, Result, Size};

/// About how much of the source is in one band: little enough to stay in the CPU's cache.
const BAND_BYTES: usize = 1 << 20;
/// Nearly as sharp as Lanczos, with fewer taps and less ringing around text.
const FILTER: FilterType = FilterType::CatmullRom;
/// How many pixels of the result that filter reaches to each side.
const REACH: f64 = 2.0;

/// Source rows, with as many above and below as the filter reaches.
struct Band {
    pixels: Vec<u8>,
    /// The span of those rows that becomes `rows` rows of the result.
    top: f64,
    height: f64,
    rows: usize,
}

/// Scales the whole rows that each call of `pull` appends, and drops an opaque alpha channel.
pub fn scale(
    channels: usize,
    from: Size,
    to: Size,
    mut pull: impl FnMut(&mut Vec<u8>) -> Result<()>,
) -> Result<Raster> {
    if ![1, 3, 4].contains(&channels)
        || !(1..=from.0).contains(&to.0)
        || !(1..=from.1).contains(&to.1)
    {
        return Err("only grey, RGB and RGBA can be scaled, only down, and not to nothing".into());
    }
    let (stride, ratio) = (from.0 * channels, from.1 as f64 / to.1 as f64);
    let step = ((BAND_BYTES as f64 / stride as f64 / ratio) as usize).max(32);

    thread::scope(|scope| {
        let (sender, bands) = sync_channel(2);
        let worker = thread::Builder::new().spawn_scoped(scope, move || {
            scale_bands(bands.iter(), channels, from.0, to)
        })?;

        let (mut overlap, mut first) = (Vec::new(), 0);
        for row in (0..to.1).step_by(step) {
            let rows = step.min(to.1 - row);
            let (start, end) = (row as f64 * ratio, (row + rows) as f64 * ratio);
            let held = ((end + REACH * ratio + 2.0) as usize).min(from.1) - first;
            let mut pixels = Vec::with_capacity(held * stride);
            pixels.append(&mut overlap);
            while pixels.len() < held * stride {
                pull(&mut pixels)?;
            }
            let next = (end - REACH * ratio - 1.0).max(0.0) as usize;
            overlap.extend_from_slice(&pixels[(next - first) * stride..]);
            pixels.truncate(held * stride);

            let top = start - first as f64;
            let height = (end - start).min(held as f64 - top);
            if sender
                .send(Band {
                    pixels,
                    top,
                    height,
                    rows,
                })
                .is_err()
            {
                break; // The worker has failed, and says why below.
            }
            first = next;
        }
        drop(sender);
        worker.join().map_err(|_| "scaling failed")?
    })
}

fn scale_bands(
    bands: impl Iterator<Item = Band>,
    channels: usize,
    width: usize,
    size: Size,
) -> Result<Raster> {
    let resize = match channels {
        1 => resize::<U8>,
        3 => resize::<U8x3>,
        _ => resize::<U8x4>,
    };
    let (mut resizer, mut scaled) = (Resizer::new(), Vec::new());
    let mut pixels = Vec::with_capacity(size.0 * size.1 * channels.min(3));
    let mut transparent = false;
    for band in bands {
        if channels == 4 && !transparent && !opaque(&band.pixels) {
            transparent = true;
            pixels = pixels
                .as_chunks()
                .0
                .iter()
                .flat_map(|&[r, g, b]| [r, g, b, 0xFF])
                .collect();
        }
        let options = ResizeOptions::new()
            .resize_alg(ResizeAlg::Convolution(FILTER))
            .crop(0.0, band.top, width as f64, band.height)
            .use_alpha(transparent);
        let from = (width, band.pixels.len() / (width * channels));
        scaled.resize(size.0 * band.rows * channels, 0);
        resize(
            &mut resizer,
            &band.pixels,
            from,
            &mut scaled,
            (size.0, band.rows),
            &options,
        )?;
        if channels == 4 && !transparent {
            pixels.extend(
                scaled
                    .as_chunks()
                    .0
                    .iter()
                    .flat_map(|&[r, g, b, _]| [r, g, b]),
            );
        } else {
            pixels.extend_from_slice(&scaled);
        }
    }
    let channels = if transparent { 4 } else { channels.min(3) };
    Ok(Raster {
        pixels,
        size,
        channels,
    })
}

fn resize<P: PixelTrait>(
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
    let pixels = rgba.as_chunks().0.iter();
    pixels.fold(u32::MAX, |all, pixel| all & u32::from_le_bytes(*pixel)) >> 24 == 0xFF
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bands_leave_no_seams() {
        let from = (9000, 300);
        let source: Vec<u8> = (0..9000 * 300_usize)
            .map(|n| (n * n / 7 % 251) as u8)
            .collect();
        for to in [(9000, 300), (8970, 299), (5130, 171), (4500, 150), (30, 1)] {
            let mut rows = source.chunks(from.0 * 7);
            let banded = scale(1, from, to, |band| {
                band.extend(rows.next().ok_or("too few rows")?);
                Ok(())
            });
            let mut whole = vec![0; to.0 * to.1];
            let options = ResizeOptions::new().resize_alg(ResizeAlg::Convolution(FILTER));
            resize::<U8>(&mut Resizer::new(), &source, from, &mut whole, to, &options).unwrap();
            let pixels = banded.unwrap().pixels;
            assert_eq!(pixels.len(), whole.len());
            assert!(pixels.iter().zip(&whole).all(|(a, b)| a.abs_diff(*b) <= 1));
        }
    }
}
