//! `index`, and the functions that share its hashes and its cache.

use bytebudget_core::dialect::{Dialect, Scalar};
use bytebudget_core::digest::{self as hashes, LONG};
use bytebudget_core::index::Indexer;
use bytebudget_core::scan::Facts;
use bytebudget_core::schema::{self, Meaning};
use bytebudget_core::tokens;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyList, PyString, PyTuple};

use crate::gil::GilTimer;
use crate::size::Separators;
use crate::walk::{Container, Leaf, Visitor, walk};
use crate::{cache, cpython};

/// What a wire format's keys mean to `index`.
#[pyclass(frozen, module = "bytebudget._core")]
pub struct Schema(schema::Schema);

type Words<'py> = Vec<Bound<'py, PyString>>;

#[pymethods]
impl Schema {
    #[new]
    #[pyo3(
        signature = (*, nests = vec![], media_types = vec![], media_keys = vec![],
            marker_keys = vec![], text_types = vec![], opaque_keys = vec![],
            literal_keys = vec![]),
        text_signature = "(*, nests=(), media_types=(), media_keys=(), marker_keys=(), \
            text_types=(), opaque_keys=(), literal_keys=())"
    )]
    fn new(
        nests: Words,
        media_types: Words,
        media_keys: Words,
        marker_keys: Words,
        text_types: Words,
        opaque_keys: Words,
        literal_keys: Words,
    ) -> PyResult<Self> {
        let mut schema = schema::Schema::default();
        for (words, meaning) in [
            (nests, Meaning::NEST),
            (media_types, Meaning::MEDIA_TYPE),
            (media_keys, Meaning::MEDIA_KEY),
            (marker_keys, Meaning::MARKER_KEY),
            (text_types, Meaning::TEXT_TYPE),
            (opaque_keys, Meaning::OPAQUE_KEY),
            (literal_keys, Meaning::LITERAL_KEY),
        ] {
            for word in &words {
                schema.define(cpython::text(word)?, meaning);
            }
        }
        Ok(Self(schema))
    }
}

/// Facts about each item of a list.
#[pyclass(frozen, get_all, module = "bytebudget._core")]
pub struct Items {
    sizes: Py<PyList>,
    marker_bytes: Py<PyList>,
    tokens: Py<PyList>,
    digests: Py<PyList>,
    surrogates: Py<PyList>,
    recalls: Vec<usize>,
    media: Py<PyList>,
}

/// Size, hash and search plain data in one walk, remembering long strings by identity.
#[pyfunction]
#[pyo3(signature = (items, schema, ensure_ascii, separators, /))]
pub fn index(
    items: &Bound<'_, PyList>,
    schema: &Schema,
    ensure_ascii: bool,
    separators: Separators,
) -> PyResult<Items> {
    let py = items.py();
    let timer = GilTimer::new(py);
    let found = run(
        &timer,
        items,
        Some(&schema.0),
        separators.dialect(ensure_ascii),
    )?;
    let items = || found.items.iter();
    Ok(Items {
        sizes: PyList::new(py, items().map(|item| item.size))?.unbind(),
        marker_bytes: PyList::new(py, items().map(|item| item.marker_bytes))?.unbind(),
        tokens: PyList::new(py, items().map(|item| item.tokens))?.unbind(),
        digests: PyList::new(py, items().map(|item| PyBytes::new(py, &item.digest)))?.unbind(),
        surrogates: PyList::new(py, items().map(|item| item.has_surrogate))?.unbind(),
        recalls: (0..found.items.len())
            .filter(|&at| found.items[at].has_recall)
            .collect(),
        media: PyList::new(py, found.media)?.unbind(),
    })
}

/// A 32-byte cryptographic hash of plain data, whatever the order of its keys.
#[pyfunction]
#[pyo3(signature = (value, /))]
pub fn digest<'py>(value: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyBytes>> {
    let timer = GilTimer::new(value.py());
    let found = run(&timer, value, None, Dialect::COMPACT)?;
    Ok(PyBytes::new(value.py(), &found.items[0].digest))
}

/// A hash for each prefix: item `n` covers `seed` and `digests[:n]`, from 0 to all of them.
#[pyfunction]
#[pyo3(signature = (seed, digests, /))]
pub fn chain<'py>(
    py: Python<'py>,
    seed: &[u8],
    digests: Vec<Bound<'py, PyBytes>>,
) -> PyResult<Vec<Bound<'py, PyBytes>>> {
    let timer = GilTimer::new(py);
    let mut link = hashes::first_link(seed);
    let mut links = Vec::with_capacity(digests.len() + 1);
    links.push(PyBytes::new(py, &link));
    for digest in digests {
        link = hashes::next_link(&link, digest.as_bytes());
        links.push(PyBytes::new(py, &link));
        if links.len() % 256 == 0 {
            timer.share()?;
        }
    }
    Ok(links)
}

/// An estimate of the tokens in `text`.
#[pyfunction]
#[pyo3(name = "tokens", signature = (text, /))]
pub fn count_tokens(text: &Bound<'_, PyString>) -> PyResult<u64> {
    match cpython::text(text)? {
        short if short.len() < LONG => Ok(tokens::in_text(short)),
        _ => Ok(cache::get_or_scan(&GilTimer::new(text.py()), text)?.tokens),
    }
}

/// A media part: its path, itself and its size.
type Part<'py> = (Bound<'py, PyTuple>, Bound<'py, PyAny>, u64);

fn run<'a, 'py>(
    timer: &'a GilTimer<'py>,
    root: &'a Bound<'py, PyAny>,
    schema: Option<&'a schema::Schema>,
    dialect: Dialect,
) -> PyResult<Indexer<'a, Part<'py>>> {
    let mut visitor = Indexing {
        timer,
        indexer: Indexer::new(schema, dialect),
        unscanned: Some(root),
    };
    let name = if schema.is_some() { "items" } else { "value" };
    walk(timer, name, root, &mut visitor)?;
    cache::tidy(timer)?;
    Ok(visitor.indexer)
}

struct Indexing<'a, 'py> {
    timer: &'a GilTimer<'py>,
    indexer: Indexer<'a, Part<'py>>,
    /// The root, until a first unknown string has had the rest of it prefetched.
    unscanned: Option<&'a Bound<'py, PyAny>>,
}

impl<'py> Indexing<'_, 'py> {
    #[inline(always)]
    fn facts(&mut self, leaf: Leaf<'_, 'py>) -> PyResult<Option<Facts>> {
        if leaf.scalar.content_len() < LONG && !matches!(leaf.scalar, Scalar::Bytes(_)) {
            return Ok(None);
        }
        match cache::get(leaf.object) {
            None => self.scan(leaf.object).map(Some),
            known => Ok(known),
        }
    }

    #[cold]
    fn scan(&mut self, object: &Bound<'py, PyAny>) -> PyResult<Facts> {
        if let Some(root) = self.unscanned.take() {
            let rest = match root.cast::<PyList>() {
                Ok(list) => &list
                    .get_slice(self.indexer.items.len(), list.len())
                    .into_any(),
                Err(_) => root,
            };
            cache::prefetch(self.timer, rest)?;
        }
        self.timer.share()?;
        cache::get_or_scan(self.timer, object)
    }
}

impl<'py> Visitor<'py> for Indexing<'_, 'py> {
    #[inline(always)]
    fn open(&mut self, is_dict: bool) {
        self.indexer.open(is_dict);
    }

    #[inline(always)]
    fn key(&mut self, key: Leaf<'_, 'py>) -> PyResult<()> {
        let facts = self.facts(key)?;
        self.indexer.key(key.scalar, facts.as_ref());
        Ok(())
    }

    #[inline(always)]
    fn value(&mut self, value: Leaf<'_, 'py>) -> PyResult<()> {
        let facts = self.facts(value)?;
        self.indexer.value(value.scalar, facts.as_ref());
        Ok(())
    }

    fn close(&mut self, container: &Container<'py>, parents: &[Container<'py>]) -> PyResult<()> {
        self.indexer.close(container.len, |size| {
            let steps = parents.iter().map(Container::step);
            let path = PyTuple::new(self.timer.py, steps.collect::<PyResult<Vec<_>>>()?)?;
            Ok((path, container.object.clone(), size))
        })
    }
}
