//! Reading a PNG straight to a smaller size, and writing one.

use std::io::{Cursor, Write};
use std::ops::Range;
use std::thread;

use flate2::Compression;
use flate2::write::DeflateEncoder;
use png::{BitDepth, ColorType, DecodingError, Transformations, chunk};
use zlib_rs::adler32::{adler32, adler32_combine};

use crate::raster::{Raster, Result, Size};
use crate::scale::scale;
use crate::scanlines::{PAETH, Scanlines, paeth};

/// On screenshots, level 6 takes twice as long to save one byte in twenty.
const LEVEL: u32 = 2;
const ZLIB_HEADER: [u8; 2] = [0x78, 0x5E];
/// A picture is deflated in at most this many strips at once, whatever the machine's cores.
const STRIPS: usize = 4;
const LEAST_STRIP_BYTES: usize = 1 << 19;

pub struct Png {
    pub raster: Raster,
    pub profile: Option<Vec<u8>>,
    pub exif: Option<Vec<u8>>,
}

/// Reads a PNG's first frame at the size `to`. None for the rare kinds, left to Pillow.
pub fn read(file: &[u8], to: Size) -> Result<Option<Png>> {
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
    let plain =
        info.bit_depth == BitDepth::Eight && info.color_type.samples() == channels && channels > 1;
    // Only a file that packs well has runs to copy. The png crate is quicker on photographs.
    let raster = if plain && file.len() < info.raw_bytes() / 6 {
        let mut lines = Scanlines::new(file, from.0, channels)?;
        scale(channels, from, to, |band| {
            lines.next_row().map(|row| band.extend_from_slice(row))
        })?
    } else {
        let raster = scale(channels, from, to, |band| {
            let row = reader.next_row()?.ok_or("the PNG is cut short")?;
            band.extend_from_slice(row.data());
            Ok(())
        })?;
        // The last checksum comes after the last row. A missing trailer alone costs no pixels.
        if let Err(error @ DecodingError::Format(_)) = reader.next_row() {
            return Err(error.into());
        }
        raster
    };
    Ok(Some(Png {
        raster,
        profile,
        exif,
    }))
}

/// Filtering helps photographs, and hinders text, whose glyphs repeat exactly without it.
pub fn write(raster: &Raster, filtered: bool) -> Result<Vec<u8>> {
    let (width, height) = raster.size;
    let mut file = Vec::new();
    let mut encoder = png::Encoder::new(&mut file, width.try_into()?, height.try_into()?);
    encoder.set_color(match raster.channels {
        1 => ColorType::Grayscale,
        3 => ColorType::Rgb,
        _ => ColorType::Rgba,
    });
    let mut writer = encoder.write_header()?;
    writer.write_chunk(chunk::IDAT, &zlib_stream(raster, filtered)?)?;
    writer.finish()?;
    Ok(file)
}

/// The png crate would do this on one thread. Strips that end in a flush can simply be joined.
fn zlib_stream(raster: &Raster, filtered: bool) -> Result<Vec<u8>> {
    let (height, stride) = (raster.size.1, raster.stride());
    let step = height.div_ceil(STRIPS).max(LEAST_STRIP_BYTES / stride);
    thread::scope(|scope| {
        let mut strips = Vec::new();
        for top in (0..height).step_by(step) {
            let rows = top..height.min(top + step);
            let work = move || deflate(raster, rows, filtered);
            strips.push((
                thread::Builder::new().spawn_scoped(scope, work)?,
                step.min(height - top),
            ));
        }
        let (mut stream, mut checksum) = (ZLIB_HEADER.to_vec(), 1);
        for (strip, rows) in strips {
            let (deflated, sum) = strip.join().map_err(|_| "deflating failed")??;
            stream.extend(deflated);
            checksum = adler32_combine(checksum, sum, (rows * (1 + stride)) as u64);
        }
        stream.extend(checksum.to_be_bytes());
        Ok(stream)
    })
}

/// Some rows as deflate blocks, and their checksum.
fn deflate(raster: &Raster, rows: Range<usize>, filtered: bool) -> Result<(Vec<u8>, u32)> {
    let (stride, last) = (raster.stride(), rows.end == raster.size.1);
    let row = |y: usize| &raster.pixels[y * stride..][..stride];
    let mut encoder = DeflateEncoder::new(Vec::new(), Compression::new(LEVEL));
    let (mut line, mut checksum) = (vec![0; 1 + stride], 1);
    for y in rows {
        if filtered && y > 0 {
            line[0] = PAETH;
            filter(&mut line[1..], row(y), row(y - 1), raster.channels);
        } else {
            line[1..].copy_from_slice(row(y));
        }
        checksum = adler32(checksum, &line);
        encoder.write_all(&line)?;
    }
    Ok((
        if last {
            encoder.finish()?
        } else {
            encoder.flush_finish()?
        },
        checksum,
    ))
}

/// Each sample less its Paeth prediction.
fn filter(line: &mut [u8], row: &[u8], above: &[u8], channels: usize) {
    for at in 0..channels {
        line[at] = row[at].wrapping_sub(above[at]);
    }
    let samples = line[channels..].iter_mut().zip(&row[channels..]);
    let neighbours = row.iter().zip(&above[channels..]).zip(above);
    for ((out, sample), ((&left, &up), &corner)) in samples.zip(neighbours) {
        *out = sample.wrapping_sub(paeth(left, up, corner));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_written_reads_back_with_its_checksum() {
        for (size, channels) in [
            ((1, 1), 1),
            ((3, 700), 4),
            ((701, 1003), 3),
            ((600_000, 2), 1),
        ] {
            let count = size.0 * size.1 * channels;
            let pixels: Vec<u8> = (0..count).map(|n| (n * n / 5 % 253) as u8).collect();
            let raster = Raster {
                pixels,
                size,
                channels,
            };
            for filtered in [false, true] {
                let mut decoder = png::Decoder::new(Cursor::new(write(&raster, filtered).unwrap()));
                decoder.ignore_checksums(false);
                let (mut reader, mut read) = (decoder.read_info().unwrap(), vec![0; count]);
                reader.next_frame(&mut read).unwrap();
                reader.finish().unwrap();
                assert!(read == raster.pixels);
            }
        }
    }
}
