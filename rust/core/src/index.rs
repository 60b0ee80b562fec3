//! Sizes, hashes and searches a list of messages in one walk, whatever does the walking.
//!
//! Everything is added to running totals. What a dict or an entry turns out to be is known by the
//! time it ends, and whatever should not have counted is then taken back.

use std::mem::take;

use crate::dialect::{Dialect, QUOTES, Scalar};
use crate::digest::{Canonical, Digest, LONG};
use crate::escapes::encoded;
use crate::scan::{Content, Facts, scan};
use crate::schema::{Meaning, Schema};
use crate::text::Text;
use crate::tokens;

pub struct Item {
    /// As if its cache markers were absent.
    pub size: u64,
    pub marker_bytes: u64,
    /// Of all but its media.
    pub tokens: u64,
    pub digest: Digest,
    pub has_surrogate: bool,
    /// Whether a string in it may be what the `recall` tool returned.
    pub has_recall: bool,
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

/// `Part` is however the walker refers to a media part.
pub struct Indexer<'a, Part> {
    /// With one, the root is a list of items. Without, the root is the item and all of it counts.
    schema: Option<&'a Schema>,
    dialect: Dialect,
    before_list: bool,

    levels: Vec<Level>,
    size: u64,
    size_with_markers: u64,
    tokens: u64,
    has_surrogate: bool,
    has_recall: bool,
    canonical: Canonical,

    pub items: Vec<Item>,
    pub media: Vec<Part>,
}

impl<'a, Part> Indexer<'a, Part> {
    pub fn new(schema: Option<&'a Schema>, dialect: Dialect) -> Self {
        Self {
            schema,
            dialect,
            before_list: schema.is_some(),
            levels: Vec::new(),
            size: 0,
            size_with_markers: 0,
            tokens: 0,
            has_surrogate: false,
            has_recall: false,
            canonical: Canonical::default(),
            items: Vec::new(),
            media: Vec::new(),
        }
    }

    #[inline(always)]
    pub fn open(&mut self, is_dict: bool) {
        if take(&mut self.before_list) {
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

    /// Bytes, and a string of `LONG` characters or more, come with their `facts`.
    #[inline(always)]
    pub fn key(&mut self, key: Scalar, facts: Option<&Facts>) {
        let (start, meaning) = (self.mark(), self.meaning(key));
        if let Some(level) = self.levels.last_mut() {
            (level.entry_start, level.key) = (start, meaning);
        }
        self.write(key, facts, false);
        self.add_size(key.key_quotes());
        self.tokens += 1;
    }

    #[inline(always)]
    pub fn value(&mut self, value: Scalar, facts: Option<&Facts>) {
        let key = self
            .levels
            .last()
            .map_or(Meaning::default(), |level| level.key);
        if key.is(Meaning::TYPE_KEY) {
            let (kind, last) = (self.meaning(value), self.levels.len() - 1);
            self.levels[last].kind = kind;
        }
        if value.content_len() >= LONG {
            let is_data = key.is(Meaning::DATA_KEY);
            match value {
                Scalar::Str(text) if !(text.is_data_uri() || is_data && text.is_base64()) => {}
                _ => self.found_file(),
            }
        }
        let start = self.canonical.len();
        self.tokens += self.write(value, facts, true);
        self.finish(match value {
            Scalar::Null => Shape::Null,
            Scalar::Str(_) => Shape::Str(self.canonical.len() - start),
            _ => Shape::Other,
        });
    }

    /// Ends a container of `len` items. If it is media, `part` gets its size and describes it.
    pub fn close<E>(
        &mut self,
        len: usize,
        part: impl FnOnce(u64) -> Result<Part, E>,
    ) -> Result<(), E> {
        let Some(level) = self.levels.pop() else {
            return Ok(()); // the list of items itself
        };
        self.size += self.dialect.punctuation(level.is_dict, level.kept);
        self.size_with_markers += self.dialect.punctuation(level.is_dict, len);
        let shape = if level.is_dict {
            self.close_dict(&level, len, part)?
        } else {
            self.close_list(&level)
        };
        self.finish(shape);
        Ok(())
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
        match (self.schema, scalar) {
            (Some(schema), Scalar::Str(text)) => schema.meaning(text),
            _ => Meaning::default(),
        }
    }

    /// Writes a string to the digest. Returns its size without quotes and, if asked, its tokens.
    #[inline(always)]
    fn write_str(&mut self, text: Text, facts: Option<&Facts>, count: bool) -> (u64, u64) {
        let (size, tokens) = if let Some(facts) = facts {
            self.canonical.long(&facts.hash);
            self.has_surrogate |= facts.has_surrogate;
            (facts.size, facts.tokens)
        } else {
            self.canonical.short(text);
            self.has_surrogate |= text.has_surrogate();
            self.has_recall |= text.is_recall_marker();
            (encoded(text), if count { tokens::in_text(text) } else { 0 })
        };
        (size.pick(self.dialect.ensure_ascii), tokens)
    }

    /// Adds a key or a value to the size and the digest. Returns its tokens, if asked.
    #[inline(always)]
    fn write(&mut self, scalar: Scalar, facts: Option<&Facts>, count: bool) -> u64 {
        let mut tokens = 1;
        match scalar {
            Scalar::Str(text) => {
                let (size, tokens) = self.write_str(text, facts, count);
                self.add_size(QUOTES + size);
                return tokens;
            }
            Scalar::Number(written) => {
                let (text, is_bytes) = (Text::Ucs1(written.as_bytes()), false);
                let facts = (text.len() >= LONG).then(|| scan(&[Content { text, is_bytes }])[0]);
                self.canonical.number();
                tokens = self.write_str(text, facts.as_ref(), count).1;
            }
            Scalar::Null => self.canonical.null(),
            Scalar::Bool(flag) => self.canonical.bool(flag),
            Scalar::Int(int) => {
                self.canonical.int(int);
                tokens = tokens::in_int(int);
            }
            Scalar::Bytes(_) => tokens = self.write_str(Text::Ucs1(b""), facts, count).1,
        }
        self.add_size(self.dialect.size(scalar));
        tokens
    }

    /// Hands a finished value to its container.
    #[inline(always)]
    fn finish(&mut self, shape: Shape) {
        let Some(level) = self.levels.last_mut() else {
            self.items.push(Item {
                marker_bytes: take(&mut self.size_with_markers) - self.size,
                size: take(&mut self.size),
                tokens: take(&mut self.tokens),
                has_surrogate: take(&mut self.has_surrogate),
                has_recall: take(&mut self.has_recall),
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
        if matches!(shape, Shape::Null) && self.schema.is_some() {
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

    fn close_dict<E>(
        &mut self,
        level: &Level,
        len: usize,
        part: impl FnOnce(u64) -> Result<Part, E>,
    ) -> Result<Shape, E> {
        self.canonical.close_dict(level.start.written, level.hashed);
        let in_list = self
            .levels
            .last()
            .map_or(self.schema.is_some(), |parent| !parent.is_dict);
        if in_list && level.kept == 0 && len > 0 {
            self.take_back(level.start);
            return Ok(Shape::Marker);
        }
        // A part of a kind that the schema does not name is media if it holds a file and no text.
        let is_part = in_list && !self.levels.is_empty() && !matches!(level.text, Shape::Str(_));
        let is_named = level.holds_media || level.kind.is(Meaning::MEDIA_TYPE);
        if level.searched && (is_named || (is_part && level.holds_file)) {
            self.tokens = level.start.tokens;
            self.media.truncate(level.start.media);
            self.media.push(part(self.size - level.start.size)?);
        } else if level.holds_file {
            self.found_file();
        }
        Ok(match (level.hashed, level.text) {
            (2, Shape::Str(len)) if level.kind.is(Meaning::TEXT_TYPE) => Shape::TextBlock(len),
            _ => Shape::Other,
        })
    }
}
