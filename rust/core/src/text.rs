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
    #[allow(clippy::len_without_is_empty)]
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

    /// Whether it holds half of a UTF-16 pair, which UTF-8 cannot encode.
    pub fn has_surrogate(self) -> bool {
        // No early exit, so that the loop is vectorised.
        fn any<U: Copy + Into<u32>>(units: &[U]) -> bool {
            let is_surrogate = |unit: U| unit.into() >> 11 == 0xd800 >> 11;
            units.iter().fold(false, |any, &u| any | is_surrogate(u))
        }
        match self {
            Self::Ucs1(_) => false,
            Self::Ucs2(units) => any(units),
            Self::Ucs4(units) => any(units),
        }
    }

    /// Whether it starts as a data URI in base64 does.
    pub fn is_data_uri(self) -> bool {
        let Self::Ucs1(units) = self.window(0, 128) else {
            return false;
        };
        units.starts_with(b"data:") && units.windows(8).any(|run| run == b";base64,")
    }

    /// Whether it starts with a long run of base64, in either alphabet.
    pub fn is_base64(self) -> bool {
        let is_digit = |unit: &u8| unit.is_ascii_alphanumeric() || b"+/-_".contains(unit);
        matches!(self.window(0, 64), Self::Ucs1(units) if units.iter().all(is_digit))
    }

    /// Whether it starts as a result of the `recall` tool does, perhaps quoted as JSON.
    pub fn is_recall_marker(self) -> bool {
        let Self::Ucs1(units) = self else {
            return false;
        };
        let unquoted = units.strip_prefix(b"\"").unwrap_or(units);
        unquoted.starts_with(b"[bytebudget: recall ")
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
