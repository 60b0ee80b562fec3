//! `survey`, and the functions that share its hashes and its memory.
//!
//! The walk adds everything to running totals. What a dict or an entry turns out to be is known by
//! the time it ends, and whatever should not have counted is then taken back.

use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyList, PyString, PyTuple};

use crate::canonical::{self, Canonical, Digest, LONG};
use crate::dialect::{Dialect, QUOTES, Separators, key_quotes};
use crate::escapes::encoded;
use crate::layout::{Layout, Meaning};
use crate::memory::{self, Facts};
use crate::node::{Scalar, spell};
use crate::text::Text;
use crate::turn::Turn;
use crate::walk::{Container, Leaf, Visitor, walk};
use crate::{cpython, tokens};

/// Facts about each item of a list.
#[pyclass(frozen, get_all, module = "bytebudget._core")]
pub struct Survey {
    sizes: Py<PyList>,
    marker_bytes: u64,
    tokens: Py<PyList>,
    digests: Py<PyList>,
    media: Py<PyList>,
    has_surrogate: bool,
}

/// Size, hash and search plain data in one walk, remembering long strings by identity.
#[pyfunction]
#[pyo3(signature = (items, layout, ensure_ascii, separators, /))]
pub fn survey(
    items: &Bound<'_, PyList>,
    layout: &Layout,
    ensure_ascii: bool,
    separators: Separators,
) -> PyResult<Survey> {
    let py = items.py();
    let turn = Turn::new(py);
    let dialect = Dialect {
        ensure_ascii,
        separators,
    };
    let found = Surveyor::run(&turn, items, Some(layout), dialect)?;
    let items = || found.items.iter();
    turn.share()?;
    Ok(Survey {
        sizes: PyList::new(py, items().map(|item| item.size))?.unbind(),
        marker_bytes: found.size_with_markers - items().map(|item| item.size).sum::<u64>(),
        tokens: PyList::new(py, items().map(|item| item.tokens))?.unbind(),
        digests: PyList::new(py, items().map(|item| PyBytes::new(py, &item.digest)))?.unbind(),
        media: PyList::new(py, found.media)?.unbind(),
        has_surrogate: found.has_surrogate,
    })
}

/// A 32-byte cryptographic hash of plain data, whatever the order of its keys.
#[pyfunction]
#[pyo3(signature = (value, /))]
pub fn digest<'py>(value: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyBytes>> {
    let turn = Turn::new(value.py());
    let dialect = Dialect {
        ensure_ascii: false,
        separators: Separators::COMPACT,
    };
    let found = Surveyor::run(&turn, value, None, dialect)?;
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
    let turn = Turn::new(py);
    let mut link = canonical::first_link(seed);
    let mut links = Vec::with_capacity(digests.len() + 1);
    links.push(PyBytes::new(py, &link));
    for digest in digests {
        link = canonical::next_link(&link, digest.as_bytes());
        links.push(PyBytes::new(py, &link));
        if links.len() % 256 == 0 {
            turn.share()?;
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
        _ => Ok(memory::recall_or_learn(&Turn::new(text.py()), text)?.tokens),
    }
}

struct Item {
    size: u64,
    tokens: u64,
    digest: Digest,
}

/// The running totals at some moment.
#[derive(Clone, Copy, Default)]
struct Mark {
    size: u64,
    tokens: u64,
    written: usize,
    media: usize,
}

/// An open dict or list.
#[derive(Default)]
struct Level {
    is_dict: bool,
    /// Whether it is an item, or is reached from one through `nests` and lists alone.
    searched: bool,
    start: Mark,
    /// Its items, but for cache markers.
    kept: usize,
    /// In a list, the last of those. In a dict, the value of "text".
    text: Shape,
    /// Whether a file's content is in it, and in no media part so far.
    holds_file: bool,

    // Only for dicts:
    entry_start: Mark,
    key: Meaning,
    /// The entries that the digest covers.
    hashed: usize,
    kind: Meaning,
    holds_media: bool,
}

/// What a finished value is to its container.
#[derive(Clone, Copy, Default)]
enum Shape {
    Null,
    /// A string, and the length of its canonical form.
    Str(usize),
    /// `{"type": ..., "text": s}`, and the length of the canonical form of `s`.
    TextBlock(usize),
    /// A list item that holds nothing but cache markers.
    Marker,
    #[default]
    Other,
}

struct Surveyor<'a, 'py> {
    turn: &'a Turn<'py>,
    /// With one, the root is a list of items. Without, the root is the item and all of it counts.
    layout: Option<&'a Layout>,
    dialect: Dialect,
    /// The root, until a first unknown string has had the rest of it learned.
    unscouted: Option<&'a Bound<'py, PyAny>>,
    before_list: bool,

    levels: Vec<Level>,
    size: u64,
    tokens: u64,
    canonical: Canonical,

    items: Vec<Item>,
    size_with_markers: u64,
    has_surrogate: bool,
    media: Vec<(Bound<'py, PyTuple>, Bound<'py, PyAny>, u64)>,
}

impl<'a, 'py> Surveyor<'a, 'py> {
    fn run(
        turn: &'a Turn<'py>,
        root: &'a Bound<'py, PyAny>,
        layout: Option<&'a Layout>,
        dialect: Dialect,
    ) -> PyResult<Self> {
        let mut surveyor = Self {
            turn,
            layout,
            dialect,
            unscouted: Some(root),
            before_list: layout.is_some(),
            levels: Vec::new(),
            size: 0,
            tokens: 0,
            canonical: Canonical::default(),
            items: Vec::new(),
            size_with_markers: 0,
            has_surrogate: false,
            media: Vec::new(),
        };
        let name = if layout.is_some() { "items" } else { "value" };
        walk(turn, name, root, &mut surveyor)?;
        memory::tidy(turn)?;
        Ok(surveyor)
    }

    fn mark(&self) -> Mark {
        Mark {
            size: self.size,
            tokens: self.tokens,
            written: self.canonical.len(),
            media: self.media.len(),
        }
    }

    fn take_back(&mut self, mark: Mark) {
        self.size = mark.size;
        self.tokens = mark.tokens;
        self.canonical.truncate(mark.written);
        self.media.truncate(mark.media);
    }

    fn add_size(&mut self, size: u64) {
        self.size += size;
        self.size_with_markers += size;
    }

    #[inline(always)]
    fn meaning(&self, scalar: Scalar) -> Meaning {
        match (self.layout, scalar) {
            (Some(layout), Scalar::Str(text)) => layout.meaning(text),
            _ => Meaning::default(),
        }
    }

    /// Writes a long string or bytes to the digest.
    fn write_long(&mut self, object: &Bound<'py, PyAny>) -> PyResult<Facts> {
        let facts = match memory::recall(object) {
            Some(facts) => facts,
            None => {
                if let Some(root) = self.unscouted.take() {
                    let rest = match root.cast::<PyList>() {
                        Ok(list) => &list.get_slice(self.items.len(), list.len()).into_any(),
                        Err(_) => root,
                    };
                    memory::learn_all(self.turn, rest)?;
                }
                let facts = memory::recall_or_learn(self.turn, object)?;
                self.turn.share()?;
                facts
            }
        };
        self.canonical.long(&facts.hash);
        Ok(facts)
    }

    /// Writes a string to the digest. Returns its size without quotes and, if asked, its tokens.
    #[inline(always)]
    fn write_str(
        &mut self,
        string: &Bound<'py, PyAny>,
        text: Text,
        count: bool,
    ) -> PyResult<(u64, u64)> {
        let (size, tokens) = if text.len() < LONG {
            self.canonical.short(text);
            self.has_surrogate |= text.has_surrogate();
            (encoded(text), if count { tokens::in_text(text) } else { 0 })
        } else {
            let facts = self.write_long(string)?;
            self.has_surrogate |= facts.has_surrogate;
            (facts.size, facts.tokens)
        };
        Ok((size.pick(self.dialect.ensure_ascii), tokens))
    }

    /// Adds a key or a value to the size and the digest. Returns its tokens, if asked.
    #[inline(always)]
    fn write(&mut self, leaf: Leaf<'_, 'py>, count: bool) -> PyResult<u64> {
        let mut tokens = 1;
        match leaf.scalar {
            Scalar::Str(text) => {
                let (size, tokens) = self.write_str(leaf.object, text, count)?;
                self.add_size(QUOTES + size);
                return Ok(tokens);
            }
            Scalar::Number(number) => {
                self.canonical.number();
                let json = spell(number)?;
                let (size, tokens) = self.write_str(&json, cpython::text(&json)?, count)?;
                self.add_size(size);
                return Ok(tokens);
            }
            Scalar::Null => self.canonical.null(),
            Scalar::Bool(flag) => self.canonical.bool(flag),
            Scalar::Int(int) => {
                self.canonical.int(int);
                tokens = tokens::in_int(int);
            }
            Scalar::Bytes(_) => tokens = self.write_long(leaf.object)?.tokens,
        }
        self.add_size(self.dialect.size(leaf.scalar)?);
        Ok(tokens)
    }

    /// Hands a finished value to its container.
    #[inline(always)]
    fn finish(&mut self, shape: Shape) {
        let Some(level) = self.levels.last_mut() else {
            self.items.push(Item {
                size: std::mem::take(&mut self.size),
                tokens: std::mem::take(&mut self.tokens),
                digest: self.canonical.finish(),
            });
            return;
        };
        if !level.is_dict {
            if !matches!(shape, Shape::Marker) {
                level.kept += 1;
                level.text = shape;
                self.canonical.end_item(level.start.written);
            }
            return;
        }

        let start = level.entry_start;
        if level.searched && level.key.is(Meaning::MARKER_KEY) {
            return self.take_back(start);
        }
        level.kept += 1;
        if matches!(shape, Shape::Null) && self.layout.is_some() {
            self.tokens = start.tokens;
            return self.canonical.truncate(start.written);
        }
        level.hashed += 1;
        self.canonical.end_entry(start.written);
        if level.key.is(Meaning::TEXT_KEY) {
            level.text = shape;
        }
        if level.key.is(Meaning::OPAQUE_KEY) {
            self.tokens = start.tokens;
        }
    }

    /// Notes that the open container has a file's content under its current key.
    fn found_file(&mut self) {
        if let Some(level) = self.levels.last_mut() {
            level.holds_file |= !level.key.is(Meaning::HIDES_FILES);
        }
    }

    fn close_list(&mut self, level: &Level) -> Shape {
        if level.holds_file {
            self.found_file();
        }
        if let (1, Shape::TextBlock(len)) = (level.kept, level.text) {
            self.canonical.unwrap_text_block(level.start.written, len);
            return Shape::Str(len);
        }
        self.canonical.close_list();
        Shape::Other
    }

    fn close_dict(
        &mut self,
        level: &Level,
        dict: &Container<'py>,
        parents: &[Container<'py>],
    ) -> PyResult<Shape> {
        self.canonical.close_dict(level.start.written, level.hashed);
        let in_list = parents.last().is_some_and(|parent| !parent.is_dict);
        if in_list && level.kept == 0 && dict.len > 0 {
            self.take_back(level.start);
            return Ok(Shape::Marker);
        }
        // A part of a kind that the layout does not name is media if it holds a file and no text.
        let is_part = in_list && !self.levels.is_empty() && !matches!(level.text, Shape::Str(_));
        let is_named = level.holds_media || level.kind.is(Meaning::MEDIA_TYPE);
        if level.searched && (is_named || (is_part && level.holds_file)) {
            let steps = parents.iter().map(Container::step);
            let path = PyTuple::new(self.turn.py, steps.collect::<PyResult<Vec<_>>>()?)?;
            self.tokens = level.start.tokens;
            self.media.truncate(level.start.media);
            let size = self.size - level.start.size;
            self.media.push((path, dict.object.clone(), size));
        } else if level.holds_file {
            self.found_file();
        }
        Ok(match (level.hashed, level.text) {
            (2, Shape::Str(len)) if level.kind.is(Meaning::TEXT_TYPE) => Shape::TextBlock(len),
            _ => Shape::Other,
        })
    }
}

impl<'py> Visitor<'py> for Surveyor<'_, 'py> {
    #[inline(always)]
    fn open(&mut self, is_dict: bool) {
        if std::mem::take(&mut self.before_list) {
            return;
        }
        let mut searched = true;
        if let Some(parent) = self.levels.last_mut() {
            searched = parent.searched && (!parent.is_dict || parent.key.is(Meaning::NEST));
            parent.holds_media |= is_dict && parent.key.is(Meaning::MEDIA_KEY);
        }
        self.levels.push(Level {
            is_dict,
            searched,
            start: self.mark(),
            ..Level::default()
        });
        self.canonical.open(is_dict);
    }

    #[inline(always)]
    fn key(&mut self, key: Leaf<'_, 'py>) -> PyResult<()> {
        let (start, meaning) = (self.mark(), self.meaning(key.scalar));
        if let Some(level) = self.levels.last_mut() {
            (level.entry_start, level.key) = (start, meaning);
        }
        self.write(key, false)?;
        self.add_size(key_quotes(key.scalar));
        self.tokens += 1;
        Ok(())
    }

    #[inline(always)]
    fn value(&mut self, value: Leaf<'_, 'py>) -> PyResult<()> {
        if let Some(level) = self.levels.last()
            && level.key.is(Meaning::TYPE_KEY)
        {
            let (kind, last) = (self.meaning(value.scalar), self.levels.len() - 1);
            self.levels[last].kind = kind;
        }
        if value.scalar.content_len() >= LONG {
            let key = self.levels.last().map(|level| level.key);
            let is_data = key.is_some_and(|key| key.is(Meaning::DATA_KEY));
            match value.scalar {
                Scalar::Str(text) if !(text.is_data_uri() || is_data && text.is_base64()) => {}
                _ => self.found_file(),
            }
        }
        let start = self.canonical.len();
        self.tokens += self.write(value, true)?;
        self.finish(match value.scalar {
            Scalar::Null => Shape::Null,
            Scalar::Str(_) => Shape::Str(self.canonical.len() - start),
            _ => Shape::Other,
        });
        Ok(())
    }

    fn close(&mut self, container: &Container<'py>, parents: &[Container<'py>]) -> PyResult<()> {
        let Some(level) = self.levels.pop() else {
            return Ok(()); // the list of items itself
        };
        self.size += self.dialect.punctuation(level.is_dict, level.kept);
        self.size_with_markers += self.dialect.punctuation(level.is_dict, container.len);
        let shape = if level.is_dict {
            self.close_dict(&level, container, parents)?
        } else {
            self.close_list(&level)
        };
        self.finish(shape);
        Ok(())
    }
}
