//! The rows of a plain PNG: 8-bit RGB or RGBA, not interlaced, as nearly every screenshot is.
//!
//! The png crate reads these too, but spends most of that time undoing the Paeth filter pixel by
//! pixel. In a screenshot most pixels repeat the one above, and those can be copied in runs. That
//! takes a third off the time of compressing one.

use std::hint::select_unpredictable;
use std::io::{Cursor, Read};

use flate2::Crc;
use flate2::bufread::DeflateDecoder;

use crate::raster::Result;

pub const PAETH: u8 = 4;
const RUN: usize = 16;

pub struct Scanlines {
    stream: DeflateDecoder<Cursor<Vec<u8>>>,
    channels: usize,
    /// The filter's number and then the row, for this row and the one above.
    line: Vec<u8>,
    above: Vec<u8>,
}

impl Scanlines {
    pub fn new(file: &[u8], width: usize, channels: usize) -> Result<Self> {
        let mut packed = Cursor::new(image_data(file).ok_or("the PNG is damaged or cut short")?);
        packed.set_position(2); // Past zlib's header. The chunks' checksums stand in for its own.
        let line = vec![0; 1 + width * channels];
        Ok(Self {
            stream: DeflateDecoder::new(packed),
            channels,
            above: line.clone(),
            line,
        })
    }

    pub fn next_row(&mut self) -> Result<&[u8]> {
        std::mem::swap(&mut self.line, &mut self.above);
        self.stream.read_exact(&mut self.line)?;
        let (filter, row, above) = (self.line[0], &mut self.line[1..], &self.above[1..]);
        match self.channels {
            3 => unfilter::<3>(filter, row, above)?,
            _ => unfilter::<4>(filter, row, above)?,
        }
        Ok(row)
    }
}

/// The IDAT chunks joined, if they are all whole.
fn image_data(file: &[u8]) -> Option<Vec<u8>> {
    let (mut rest, mut data) = (file.get(8..)?, Vec::with_capacity(file.len()));
    while data.is_empty() || rest.get(4..8) == Some(b"IDAT") {
        let (length, after) = rest.split_first_chunk()?;
        let (chunk, after) =
            after.split_at_checked((u32::from_be_bytes(*length) as usize).checked_add(4)?)?;
        let (checksum, after) = after.split_first_chunk()?;
        if let Some(body) = chunk.strip_prefix(b"IDAT") {
            let mut crc = Crc::new();
            crc.update(chunk);
            (crc.sum() == u32::from_be_bytes(*checksum)).then_some(())?;
            data.extend_from_slice(body);
        }
        rest = after;
    }
    Some(data)
}

fn unfilter<const N: usize>(filter: u8, row: &mut [u8], above: &[u8]) -> Result<()> {
    let (pixels, ups) = (row.as_chunks_mut::<N>().0, above.as_chunks::<N>().0);
    let mut before = ([0; N], [0; N]);
    match filter {
        0 => {}
        1 => add(pixels, ups, &mut before, |left, _, _| left),
        2 => row
            .iter_mut()
            .zip(above)
            .for_each(|(x, up)| *x = x.wrapping_add(*up)),
        3 => add(pixels, ups, &mut before, |left, up, _| left.midpoint(up)),
        PAETH => {
            for (run, ups) in pixels.chunks_mut(RUN).zip(ups.chunks(RUN)) {
                // Where left equals corner the prediction is the pixel above, and with nothing
                // added to it the same then holds for the next pixel.
                if before.0 == before.1 && run.as_flattened().iter().fold(0, |any, x| any | x) == 0
                {
                    run.copy_from_slice(ups);
                    before = (ups[ups.len() - 1], ups[ups.len() - 1]);
                } else {
                    add(run, ups, &mut before, paeth);
                }
            }
        }
        _ => return Err("the PNG has an unknown filter".into()),
    }
    Ok(())
}

/// Adds to each sample its prediction. `before` holds the pixels to the left and in the corner.
fn add<const N: usize>(
    pixels: &mut [[u8; N]],
    ups: &[[u8; N]],
    before: &mut ([u8; N], [u8; N]),
    predict: impl Fn(u8, u8, u8) -> u8,
) {
    let (mut left, mut corner) = *before;
    for (pixel, up) in pixels.iter_mut().zip(ups) {
        *pixel = std::array::from_fn(|c| pixel[c].wrapping_add(predict(left[c], up[c], corner[c])));
        (left, corner) = (*pixel, *up);
    }
    *before = (left, corner);
}

/// Whichever neighbour is nearest to `left + up - corner`.
pub fn paeth(left: u8, up: u8, corner: u8) -> u8 {
    let (low, high) = (left.min(up), left.max(up));
    let pivot = 3 * i16::from(corner) - i16::from(left) - i16::from(up);
    let unless_high = select_unpredictable(pivot >= high.into(), low, corner);
    select_unpredictable(pivot <= low.into(), high, unless_high)
}

#[cfg(test)]
mod tests {
    use png::Filter::{Adaptive, Avg, NoFilter, Paeth, Sub, Up};

    use super::*;

    #[test]
    fn paeth_is_as_the_standard_defines_it() {
        for [left, up, corner, _] in (0..1_u32 << 24).step_by(7).map(u32::to_le_bytes) {
            let guess = i16::from(left) + i16::from(up) - i16::from(corner);
            let nearest = [left, up, corner]
                .into_iter()
                .min_by_key(|&n| guess.abs_diff(n.into()));
            assert_eq!(Some(paeth(left, up, corner)), nearest);
        }
    }

    #[test]
    fn it_reads_what_the_png_crate_writes() {
        for (channels, colour) in [(3, png::ColorType::Rgb), (4, png::ColorType::Rgba)] {
            for (width, filter) in [1, 16, 17, 150].into_iter().flat_map(|width| {
                [NoFilter, Sub, Up, Avg, Paeth, Adaptive].map(|filter| (width, filter))
            }) {
                // Flat blocks with specks, so that runs start and stop at every offset.
                let sample = |n: usize| {
                    let (x, y) = (n / channels % width, n / channels / width);
                    ((x + y / 9) / 37 * 90 + y / 5 * 31 + usize::from(n * n % 211 == 4) * n) as u8
                };
                let pixels: Vec<u8> = (0..width * channels * 300).map(sample).collect();
                let mut file = Vec::new();
                let mut encoder = png::Encoder::new(&mut file, width as u32, 300);
                encoder.set_color(colour);
                encoder.set_filter(filter);
                encoder
                    .write_header()
                    .unwrap()
                    .write_image_data(&pixels)
                    .unwrap();
                let mut lines = Scanlines::new(&file, width, channels).unwrap();
                for row in pixels.chunks(width * channels) {
                    assert_eq!(lines.next_row().unwrap(), row);
                }
            }
        }
    }
}
