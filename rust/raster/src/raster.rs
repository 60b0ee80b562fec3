//! Pixels in memory.

use std::error::Error;

use crate::scale::scale;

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

impl Raster {
    pub fn stride(&self) -> usize {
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
}
