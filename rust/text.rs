//! A string as CPython stores it: one unit a code point, in the narrowest width that holds them all.

use std::ops::Range;

#[derive(Clone, Copy, Debug)]
pub enum Text<'a> {
    /// Latin-1, not UTF-8.
    Ucs1(&'a [u8]),
    /// Surrogates here are code points of their own, never pairs.
    Ucs2(&'a [u16]),
    Ucs4(&'a [u32]),
}

/// Evaluates `$body` with `$units` bound to the slice, whatever its width.
macro_rules! with_units {
    ($text:expr, $units:ident => $body:expr) => {
        match $text {
            Text::Ucs1($units) => $body,
            Text::Ucs2($units) => $body,
            Text::Ucs4($units) => $body,
        }
    };
}
pub(crate) use with_units;

impl<'a> Text<'a> {
    pub fn len(self) -> usize {
        with_units!(self, units => units.len())
    }

    /// Bytes a unit.
    pub fn width(self) -> u8 {
        match self {
            Self::Ucs1(_) => 1,
            Self::Ucs2(_) => 2,
            Self::Ucs4(_) => 4,
        }
    }

    /// The units as they lie in memory.
    pub fn raw(self) -> &'a [u8] {
        with_units!(self, units => bytemuck::cast_slice(units))
    }

    /// Up to `len` code points from `start`.
    pub fn window(self, start: usize, len: usize) -> Self {
        let range: Range<usize> = start..self.len().min(start + len);
        match self {
            Self::Ucs1(units) => Self::Ucs1(&units[range]),
            Self::Ucs2(units) => Self::Ucs2(&units[range]),
            Self::Ucs4(units) => Self::Ucs4(&units[range]),
        }
    }

    /// The text in runs short enough to stay in a core's cache and to share out between threads.
    /// Digests depend on where these are cut.
    pub fn pieces(self) -> impl Iterator<Item = Self> {
        const PIECE: usize = 256 * 1024;
        (0..self.len())
            .step_by(PIECE)
            .map(move |start| self.window(start, PIECE))
    }
}
