//! `measure` and `estimate`. One walk sizes all but the long strings, which it sets aside to be
//! scanned or sampled together.

use bytebudget_core::dialect::{Dialect, QUOTES, Scalar};
use bytebudget_core::escapes::encoded;
use bytebudget_core::sample;
use bytebudget_core::scan::on_two_threads;
use bytebudget_core::text::Text;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::PyString;

use crate::cpython;
use crate::gil::GilTimer;
use crate::walk::{Container, Leaf, Visitor, walk};

/// A shorter string is scanned on the spot, while its header is in the cache.
const LONG: usize = 256;
/// So is any string within this much of the start, which spares small requests the detour.
const SMALL_REQUEST: u64 = 32 * 1024;
/// Bounds the memory for strings set aside.
const BATCH: usize = 8192;
/// Fewer bytes than this are sized sooner than a thread starts.
const WORTH_A_THREAD: usize = 2_000_000;

/// The lengths in bytes of the `separators` argument.
#[derive(Clone, Copy)]
pub struct Separators(u64, u64);

impl Separators {
    const COMPACT: Self = Self(1, 1);

    pub fn dialect(self, ensure_ascii: bool) -> Dialect {
        let Self(comma, colon) = self;
        Dialect {
            ensure_ascii,
            comma,
            colon,
        }
    }
}

impl<'py> FromPyObject<'_, 'py> for Separators {
    type Error = PyErr;

    fn extract(pair: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        let Ok::<[Bound<PyString>; 2], _>([comma, colon]) = pair.extract() else {
            return Err(PyTypeError::new_err("separators must be a pair of strings"));
        };
        Ok(Self(
            comma.to_str()?.len() as u64,
            colon.to_str()?.len() as u64,
        ))
    }
}

/// The exact size in bytes of `request` as JSON.
#[pyfunction]
#[pyo3(
    signature = (request, /, *, ensure_ascii = false, separators = Separators::COMPACT),
    text_signature = "(request, /, *, ensure_ascii=False, separators=(',', ':'))"
)]
pub fn measure(
    request: &Bound<'_, PyAny>,
    ensure_ascii: bool,
    separators: Separators,
) -> PyResult<u64> {
    size(request, ensure_ascii, separators, u64::MAX)
}

/// The size in bytes of `request` as JSON, from samples, leaning high.
#[pyfunction]
#[pyo3(
    signature = (request, /, *, ensure_ascii = false, separators = Separators::COMPACT),
    text_signature = "(request, /, *, ensure_ascii=False, separators=(',', ':'))"
)]
pub fn estimate(
    request: &Bound<'_, PyAny>,
    ensure_ascii: bool,
    separators: Separators,
) -> PyResult<u64> {
    size(request, ensure_ascii, separators, sample::WORTH_SAMPLING)
}

fn size(
    request: &Bound<'_, PyAny>,
    ensure_ascii: bool,
    separators: Separators,
    sample_above: u64,
) -> PyResult<u64> {
    let timer = GilTimer::new(request.py());
    let mut sizer = Sizer {
        timer: &timer,
        dialect: separators.dialect(ensure_ascii),
        sample_above,
        bytes: 0,
        set_aside: Vec::new(),
    };
    walk(&timer, "request", request, &mut sizer)?;
    if !sizer.set_aside.is_empty() {
        sizer.settle()?;
    }
    Ok(sizer.bytes)
}

struct Sizer<'a, 'py> {
    timer: &'a GilTimer<'py>,
    dialect: Dialect,
    /// The most characters set aside that are still scanned in full.
    sample_above: u64,
    bytes: u64,
    set_aside: Vec<Bound<'py, PyString>>,
}

impl<'py> Sizer<'_, 'py> {
    fn settle(&mut self) -> PyResult<()> {
        let strings = std::mem::take(&mut self.set_aside);
        let mut texts = Vec::with_capacity(strings.len());
        for string in &strings {
            texts.push(cpython::text(string)?);
        }
        let characters: u64 = texts.iter().map(|text| text.len() as u64).sum();
        self.bytes += if characters > self.sample_above {
            sample::estimate(&texts, self.dialect.ensure_ascii)
        } else {
            self.scan(texts)
        };
        Ok(())
    }

    fn scan(&self, texts: Vec<Text>) -> u64 {
        let stored: usize = texts.iter().map(|text| text.raw().len()).sum();
        let mut pieces: Vec<_> = (texts.into_iter().flat_map(Text::pieces))
            .map(|piece| (piece, 0))
            .collect();
        let ensure_ascii = self.dialect.ensure_ascii;
        let work = |(piece, bytes): &mut (Text, u64)| *bytes = encoded(*piece).pick(ensure_ascii);
        if stored < WORTH_A_THREAD {
            pieces.iter_mut().for_each(work);
        } else {
            self.timer.run(true, || on_two_threads(&mut pieces, work));
        }
        pieces.iter().map(|(_, bytes)| bytes).sum()
    }
}

impl<'py> Visitor<'py> for Sizer<'_, 'py> {
    const NEEDS_EXACT_TYPES: bool = false;

    #[inline(always)]
    fn key(&mut self, key: Leaf<'_, 'py>) -> PyResult<()> {
        self.bytes += key.scalar.key_quotes();
        self.value(key)
    }

    #[inline(always)]
    fn value(&mut self, value: Leaf<'_, 'py>) -> PyResult<()> {
        if let Scalar::Str(text) = value.scalar
            && text.len() >= LONG
            && self.bytes + text.len() as u64 > SMALL_REQUEST
            && let Ok(string) = value.object.cast()
        {
            self.bytes += QUOTES;
            self.set_aside.push(string.clone());
            if self.set_aside.len() == BATCH {
                self.settle()?;
            }
        } else {
            self.bytes += self.dialect.size(value.scalar);
        }
        Ok(())
    }

    #[inline(always)]
    fn close(&mut self, container: &Container<'py>, _: &[Container<'py>]) -> PyResult<()> {
        self.bytes += self.dialect.punctuation(container.is_dict, container.len);
        Ok(())
    }
}
