//! How `json.dumps`'s options set the size of a value.

use crate::escapes::encoded;
use crate::text::Text;

pub const QUOTES: u64 = 2;

/// A value that is no list and no dict.
#[derive(Clone, Copy)]
pub enum Scalar<'a> {
    Null,
    Bool(bool),
    Int(i64),
    /// A float, or an int past 64 bits, as it is written.
    Number(&'a str),
    Str(Text<'a>),
    /// This many bytes, sent as base64.
    Bytes(usize),
}

impl Scalar<'_> {
    /// The characters in a string, or the bytes in bytes.
    #[inline(always)]
    pub fn content_len(self) -> usize {
        match self {
            Self::Str(text) => text.len(),
            Self::Bytes(len) => len,
            _ => 0,
        }
    }

    /// What it gains by being a key: JSON keys are always quoted.
    #[inline(always)]
    pub fn key_quotes(self) -> u64 {
        if let Self::Str(_) = self { 0 } else { QUOTES }
    }
}

#[derive(Clone, Copy)]
pub struct Dialect {
    pub ensure_ascii: bool,
    /// The lengths in bytes of the two separators.
    pub comma: u64,
    pub colon: u64,
}

impl Dialect {
    pub const COMPACT: Self = Self {
        ensure_ascii: false,
        comma: 1,
        colon: 1,
    };

    /// The brackets and separators of a container with `len` items.
    #[inline(always)]
    pub fn punctuation(self, is_dict: bool, len: usize) -> u64 {
        let len = len as u64;
        2 + len.saturating_sub(1) * self.comma + if is_dict { len * self.colon } else { 0 }
    }

    #[inline(always)]
    pub fn size(self, scalar: Scalar) -> u64 {
        match scalar {
            Scalar::Str(text) => QUOTES + encoded(text).pick(self.ensure_ascii),
            Scalar::Null | Scalar::Bool(true) => 4,
            Scalar::Bool(false) => 5,
            Scalar::Int(int) => {
                let digits = int.unsigned_abs().checked_ilog10().unwrap_or(0) + 1;
                u64::from(digits) + u64::from(int < 0)
            }
            Scalar::Number(written) => written.len() as u64,
            Scalar::Bytes(len) => QUOTES + 4 * (len as u64).div_ceil(3),
        }
    }
}
