//! A serialised request as Python objects, in which each file is a `Blob`, and the way back.

use std::borrow::Cow;
use std::ops::Range;

use bytebudget_core::json::{self, Token};
use bytebudget_core::scan::{Facts, WORTH_A_THREAD};
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::{PyIndexError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyList, PySlice, PyString};
use rustc_hash::FxHashMap;

use crate::cpython;
use crate::gil::GilTimer;
use crate::walk::RequestError;

/// A data URI or base64 that stays in the body it came in. It sizes and hashes as its string does.
#[pyclass(frozen, module = "bytebudget._core")]
pub struct Blob {
    body: Py<PyBytes>,
    range: Range<usize>,
    pub facts: Facts,
}

impl Blob {
    pub fn ascii(&self, py: Python<'_>) -> &[u8] {
        &self.body.as_bytes(py)[self.range.clone()]
    }
}

#[pymethods]
impl Blob {
    fn __len__(&self) -> usize {
        self.range.len()
    }

    fn __getitem__<'py>(&self, slice: &Bound<'py, PySlice>) -> PyResult<Bound<'py, PyString>> {
        let (py, at) = (slice.py(), slice.indices(self.range.len() as isize)?);
        if at.step != 1 {
            return Err(PyIndexError::new_err("a slice of a Blob has no step"));
        }
        PyString::from_bytes(py, &self.ascii(py)[at.start as usize..][..at.slicelength])
    }

    fn __str__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyString>> {
        PyString::from_bytes(py, self.ascii(py))
    }

    fn __eq__(&self, other: &Self) -> bool {
        self.facts.hash == other.facts.hash
    }
}

type Spans = Vec<Vec<(usize, usize)>>;

/// `body` as plain data; and for each entry of its root, where that entry's items lie.
#[pyfunction]
#[pyo3(signature = (body, /, two_threads = true))]
pub fn read_json<'py>(
    body: &Bound<'py, PyBytes>,
    two_threads: bool,
) -> PyResult<(Bound<'py, PyAny>, Spans)> {
    let (py, bytes) = (body.py(), body.as_bytes());
    let timer = GilTimer::new(py);
    let document = timer
        .run(bytes.len() >= WORTH_A_THREAD, || {
            json::read(bytes, two_threads)
        })
        .map_err(|error| RequestError::new_err(error.to_string()))?;
    let mut blobs = document.blobs.into_iter();
    let mut builder = Builder::default();
    for (count, token) in document.tokens.into_iter().enumerate() {
        let value = match token {
            Token::Null => py.None().into_bound(py),
            Token::Bool(flag) => flag.into_bound_py_any(py)?,
            Token::Int(int) => int.into_bound_py_any(py)?,
            Token::Float(float) => float.into_bound_py_any(py)?,
            Token::Str(text) => builder.string(py, text)?,
            Token::Literal(written) => literal(py, written)?,
            Token::Blob(range) => {
                let (body, facts) = (body.clone().unbind(), blobs.next().unwrap_or_default());
                Blob { body, range, facts }.into_bound_py_any(py)?
            }
            Token::Open { is_dict } => {
                builder.open.push((is_dict, builder.values.len()));
                continue;
            }
            Token::Close => builder.close(py)?,
        };
        builder.values.push(value);
        if count % 64 == 63 {
            timer.share()?;
        }
    }
    let pairs = |spans: Vec<Range<usize>>| spans.iter().map(|at| (at.start, at.end)).collect();
    let spans = document.spans.into_iter().map(pairs).collect();
    Ok((builder.values.swap_remove(0), spans))
}

#[derive(Default)]
struct Builder<'a, 'py> {
    /// The finished keys and items of the open containers, in order.
    values: Vec<Bound<'py, PyAny>>,
    /// For each of those, whether it is a dict, and where in `values` it starts.
    open: Vec<(bool, usize)>,
    /// Keys, roles and types come again in every message.
    words: FxHashMap<&'a [u8], Bound<'py, PyAny>>,
}

impl<'a, 'py> Builder<'a, 'py> {
    fn string(&mut self, py: Python<'py>, text: Cow<'a, [u8]>) -> PyResult<Bound<'py, PyAny>> {
        const LONGEST_WORD: usize = 20;
        const MAX_WORDS: usize = 256;
        if let Cow::Borrowed(word) = text
            && word.len() <= LONGEST_WORD
        {
            if let Some(string) = self.words.get(word) {
                return Ok(string.clone());
            }
            if self.words.len() < MAX_WORDS {
                let string = PyString::from_bytes(py, word)?.into_any();
                return Ok(self.words.entry(word).or_insert(string).clone());
            }
        }
        Ok(PyString::from_bytes(py, &text)?.into_any())
    }

    fn close(&mut self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let (is_dict, start) = self.open.pop().unwrap_or_default();
        let children = self.values.drain(start..);
        if !is_dict {
            return Ok(PyList::new(py, children)?.into_any());
        }
        let dict = PyDict::new(py);
        for entry in children.as_slice().chunks_exact(2) {
            dict.set_item(&entry[0], &entry[1])?;
        }
        if 2 * dict.len() < children.len() {
            // Servers differ on which of the two they take.
            return Err(RequestError::new_err(
                "ambiguous JSON: an object has a key twice",
            ));
        }
        Ok(dict.into_any())
    }
}

fn literal<'py>(py: Python<'py>, written: &[u8]) -> PyResult<Bound<'py, PyAny>> {
    let json = py.import("json")?;
    PyString::from_bytes(py, written)
        .and_then(|text| json.call_method1("loads", (text,)))
        .map_err(|_| RequestError::new_err("not valid JSON: a string or a number is malformed"))
}

#[derive(FromPyObject)]
pub enum Piece<'py> {
    New(Bound<'py, PyBytes>),
    Kept(usize, usize),
}

/// The pieces joined: each is new bytes, or the start and the end of a run of `body`.
#[pyfunction]
#[pyo3(signature = (body, pieces, /))]
pub fn splice<'py>(
    py: Python<'py>,
    body: &[u8],
    pieces: Vec<Piece<'py>>,
) -> PyResult<Bound<'py, PyBytes>> {
    let runs = pieces.iter().map(|piece| match piece {
        Piece::New(bytes) => Some(bytes.as_bytes()),
        &Piece::Kept(start, end) => body.get(start..end),
    });
    let runs: Option<Vec<_>> = runs.collect();
    let runs = runs.ok_or_else(|| PyValueError::new_err("a piece is outside the body"))?;
    cpython::joined(&GilTimer::new(py), &runs)
}
