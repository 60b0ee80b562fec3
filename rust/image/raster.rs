//! Pixels in memory, and reading and writing them as PNG.

use std::error::Error;
use std::io::Cursor;

use png::{ColorType, DeflateCompression, Filter, Transformations};

use super::scale::scale;

pub type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;
pub type Size = (usize, usize);

/// A sample is this many rows out of every `SAMPLE_EVERY`.
const SAMPLE_ROWS: usize = 4;
const SAMPLE_EVERY: usize = 96;

/// Rows of 8-bit samples with 1 (grey), 3 (RGB) or 4 (RGBA) channels. Never empty.
pub struct Raster {
    pub pixels: Vec<u8>,
    pub size: Size,
    pub channels: usize,
}

pub struct Png {
    pub raster: Raster,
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
    let raster = scale(channels, from, to, |band| {
        let row = reader.next_row()?.ok_or("the PNG is cut short")?;
        band.extend_from_slice(row.data());
        Ok(())
    })?;
    Ok(Some(Png {
        raster,
        profile,
        exif,
    }))
}

impl Raster {
    fn stride(&self) -> usize {
        self.size.0 * self.channels
    }

    /// The rows from `top` up to `bottom`, scaled to `to`.
    pub fn scaled(&self, to: Size, top: usize, bottom: usize) -> Result<Self> {
        let mut rows = self.pixels.chunks(self.stride()).skip(top);
        scale(
            self.channels,
            (self.size.0, bottom.saturating_sub(top)),
            to,
            |band| {
                band.extend_from_slice(rows.next().ok_or("the picture has too few rows")?);
                Ok(())
            },
        )
    }

    /// A few rows from all the way down, to try an encoding on.
    pub fn sample(&self) -> Self {
        let spans = self.pixels.chunks(self.stride() * SAMPLE_EVERY);
        let rows: Vec<_> = spans
            .flat_map(|span| span.chunks(self.stride()).take(SAMPLE_ROWS))
            .collect();
        Self {
            pixels: rows.concat(),
            size: (self.size.0, rows.len()),
            channels: self.channels,
        }
    }

    /// Bytes to a pixel in Pillow's memory, where RGB has a fourth.
    pub fn padded_channels(&self) -> usize {
        if self.channels == 1 { 1 } else { 4 }
    }

    pub fn copy_padded(&self, padded: &mut [u8]) {
        if self.channels != 3 {
            return padded.copy_from_slice(&self.pixels);
        }
        for (to, &[r, g, b]) in padded
            .as_chunks_mut()
            .0
            .iter_mut()
            .zip(self.pixels.as_chunks().0)
        {
            *to = [r, g, b, 0xFF];
        }
    }

    /// Filtering helps photographs, and hinders text, whose glyphs repeat exactly without it.
    pub fn png(&self, filtered: bool) -> Result<Vec<u8>> {
        let mut file = Vec::new();
        let (width, height) = (self.size.0.try_into()?, self.size.1.try_into()?);
        let mut encoder = png::Encoder::new(&mut file, width, height);
        encoder.set_color(match self.channels {
            1 => ColorType::Grayscale,
            3 => ColorType::Rgb,
            _ => ColorType::Rgba,
        });
        // On screenshots, level 6 takes twice as long to save one byte in twenty.
        encoder.set_deflate_compression(DeflateCompression::Level(2));
        encoder.set_filter(if filtered {
            Filter::Adaptive
        } else {
            Filter::NoFilter
        });
        let mut writer = encoder.write_header()?;
        writer.write_image_data(&self.pixels)?;
        writer.finish()?;
        Ok(file)
    }
}
