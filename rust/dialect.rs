//! How `json.dumps`'s options set the size of everything but the inside of strings.

use std::io::{Cursor, Write};

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyFloat, PyString};

use crate::cpython;
use crate::escapes::encoded;
use crate::node::{Scalar, spell};
use crate::text::Text;

pub const QUOTES: u64 = 2;

/// The lengths in bytes of the `separators` argument.
#[derive(Clone, Copy)]
pub struct Separators {
    item: u64,
    key: u64,
}

impl Separators {
    pub const COMPACT: Self = Self { item: 1, key: 1 };
}

impl<'py> FromPyObject<'_, 'py> for Separators {
    type Error = PyErr;

    fn extract(pair: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        let Ok::<[Bound<PyString>; 2], _>([item, key]) = pair.extract() else {
            return Err(PyTypeError::new_err("separators must be a pair of strings"));
        };
        Ok(Self {
            item: utf8_len(&item)?,
            key: utf8_len(&key)?,
        })
    }
}

fn utf8_len(string: &Bound<'_, PyString>) -> PyResult<u64> {
    Ok(match cpython::text(string)? {
        Text::Ucs1(units) if units.is_ascii() => units.len(),
        _ => string.encode_utf8()?.as_bytes().len(),
    } as u64)
}

#[derive(Clone, Copy)]
pub struct Dialect {
    pub ensure_ascii: bool,
    pub separators: Separators,
}

impl Dialect {
    /// The brackets and separators of a container with `len` items.
    pub fn punctuation(self, is_dict: bool, len: usize) -> u64 {
        let (len, Separators { item, key }) = (len as u64, self.separators);
        2 + len.saturating_sub(1) * item + if is_dict { len * key } else { 0 }
    }

    #[inline(always)]
    pub fn size(self, scalar: Scalar) -> PyResult<u64> {
        Ok(match scalar {
            Scalar::Str(text) => QUOTES + encoded(text).pick(self.ensure_ascii),
            Scalar::Null | Scalar::Bool(true) => 4,
            Scalar::Bool(false) => 5,
            Scalar::Int(int) => {
                let digits = int.unsigned_abs().checked_ilog10().unwrap_or(0) + 1;
                u64::from(digits) + u64::from(int < 0)
            }
            Scalar::Number(number) => number_len(number)? as u64,
            Scalar::Bytes(len) => QUOTES + 4 * (len as u64).div_ceil(3),
        })
    }
}

fn number_len(number: &Bound<'_, PyAny>) -> PyResult<usize> {
    match number.cast::<PyFloat>().map(|float| float.value()) {
        // Without an exponent, Rust writes a float as Python does, in less time.
        Ok(float) if (1e-4..1e16).contains(&float.abs()) => {
            let mut buffer = Cursor::new([0; 32]);
            write!(buffer, "{float:?}")?;
            Ok(buffer.position() as usize)
        }
        _ => spell(number)?.len(),
    }
}

/// What a scalar gains by being a key: JSON keys are always quoted.
pub fn key_quotes(key: Scalar) -> u64 {
    if matches!(key, Scalar::Str(_)) {
        0
    } else {
        QUOTES
    }
}
