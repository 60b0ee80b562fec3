//! What is known about long strings and bytes, by object identity.
//!
//! An entry owns a reference, so its address cannot be reused and its content cannot change. Only
//! exact `str` and `bytes` are kept, so dropping one runs no Python code. The lock is taken only
//! under the GIL and is never held while that is released, so it is free whenever a thread forks.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyString};
use rustc_hash::{FxBuildHasher, FxHashMap};

use crate::canonical::{self, Digest, LONG};
use crate::cpython;
use crate::escapes::{Encoded, encoded};
use crate::text::Text;
use crate::tokens;
use crate::turn::Turn;
use crate::walk::{Leaf, RequestError, Visitor, walk};

/// When it is full of strings still in use, the memory starts again.
const MAX_ENTRIES: usize = 220_000;
/// Bounds the working memory for strings being learned.
const BATCH: usize = 1024;
const LEARNED_A_MICROSECOND: u64 = 2_000;

/// A sweep looks at every entry, so it waits until this much has been earned for each. Learning
/// earns one a byte, so a big string brings a sweep at once.
const SWEEP_PRICE: usize = 512;
const EARNED_BY_A_LOOK_UP: usize = 16;
/// With no sweep for this long, the next garbage collection of any size brings one.
const IDLE: Duration = Duration::from_secs(5);

#[derive(Clone, Copy)]
pub struct Facts {
    pub hash: Digest,
    /// Without the quotes. Zero for bytes, whose length tells their size.
    pub size: Encoded,
    pub tokens: u64,
    pub has_surrogate: bool,
}

struct Memory {
    entries: FxHashMap<usize, (Py<PyAny>, Facts)>,
    earned: usize,
    swept: Option<Instant>,
}

fn lock(_: Python<'_>) -> MutexGuard<'static, Memory> {
    static MEMORY: Mutex<Memory> = Mutex::new(Memory {
        entries: FxHashMap::with_hasher(FxBuildHasher),
        earned: 0,
        swept: None,
    });
    MEMORY.lock().unwrap_or_else(PoisonError::into_inner)
}

fn address(object: &Bound<'_, PyAny>) -> usize {
    object.as_ptr().addr()
}

pub fn recall(object: &Bound<'_, PyAny>) -> Option<Facts> {
    let mut memory = lock(object.py());
    memory.earned += EARNED_BY_A_LOOK_UP;
    Some(memory.entries.get(&address(object))?.1)
}

/// The facts of one `str` or `bytes`.
pub fn recall_or_learn<'py>(turn: &Turn<'py>, object: &Bound<'py, PyAny>) -> PyResult<Facts> {
    match recall(object) {
        Some(facts) => Ok(facts),
        None => Ok(learn(turn, std::slice::from_ref(object))?[0]),
    }
}

/// Learns all that is new in `root` together, which is faster than one string at a time.
pub fn learn_all<'py>(turn: &Turn<'py>, root: &Bound<'py, PyAny>) -> PyResult<()> {
    let unknown = FxHashMap::default();
    let mut scout = Scout { turn, unknown };
    match walk(turn, "", root, &mut scout) {
        // The caller's own walk will come to the same fault, and knows its path.
        Err(error) if error.is_instance_of::<RequestError>(turn.py) => Ok(()),
        walked => walked.and_then(|()| scout.flush()),
    }
}

struct Scout<'a, 'py> {
    turn: &'a Turn<'py>,
    unknown: FxHashMap<usize, Bound<'py, PyAny>>,
}

impl Scout<'_, '_> {
    fn flush(&mut self) -> PyResult<()> {
        let objects: Vec<_> = self.unknown.drain().map(|(_, object)| object).collect();
        learn(self.turn, &objects).map(drop)
    }
}

impl<'py> Visitor<'py> for Scout<'_, 'py> {
    fn value(&mut self, value: Leaf<'_, 'py>) -> PyResult<()> {
        if value.scalar.content_len() >= LONG && recall(value.object).is_none() {
            self.unknown
                .insert(address(value.object), value.object.clone());
            if self.unknown.len() == BATCH {
                self.flush()?;
            }
        }
        Ok(())
    }
}

fn learn<'py>(turn: &Turn<'py>, objects: &[Bound<'py, PyAny>]) -> PyResult<Vec<Facts>> {
    let contents = objects.iter().map(Content::of);
    let contents = contents.collect::<PyResult<Vec<_>>>()?;
    let stored = contents
        .iter()
        .map(|content| content.text.raw().len())
        .sum();
    let facts = study(turn, &contents, stored);

    lock(turn.py).earned += stored;
    tidy(turn)?;
    if lock(turn.py).entries.len() + objects.len() > MAX_ENTRIES {
        forget(turn, |_| true)?;
    }
    let mut memory = lock(turn.py);
    for ((object, content), facts) in objects.iter().zip(contents).zip(&facts) {
        let exact = object.is_exact_instance_of::<PyString>() || content.is_bytes;
        if exact && content.text.len() >= LONG {
            let entry = (object.clone().unbind(), *facts);
            memory.entries.insert(address(object), entry);
        }
    }
    Ok(facts)
}

#[derive(Clone, Copy)]
struct Content<'a> {
    text: Text<'a>,
    is_bytes: bool,
}

impl<'a> Content<'a> {
    fn of(object: &'a Bound<'_, PyAny>) -> PyResult<Self> {
        let (text, is_bytes) = match object.cast_exact::<PyBytes>() {
            Ok(bytes) => (Text::Ucs1(bytes.as_bytes()), true),
            Err(_) => (cpython::text(object.cast()?)?, false),
        };
        Ok(Self { text, is_bytes })
    }
}

/// Hashes and scans each piece while it is in the cache, then joins the pieces of each string.
fn study(turn: &Turn<'_>, contents: &[Content], stored: usize) -> Vec<Facts> {
    const BLANK: Facts = Facts {
        hash: [0; 32],
        size: Encoded { utf8: 0, ascii: 0 },
        tokens: 0,
        has_surrogate: false,
    };
    let mut pieces = Vec::with_capacity(contents.len());
    for &content in contents {
        let cut = content.text.pieces();
        pieces.extend(cut.map(|text| (Content { text, ..content }, BLANK)));
    }
    let expected = Duration::from_micros(stored as u64 / LEARNED_A_MICROSECOND);
    turn.for_each(&mut pieces, expected, |(piece, facts)| {
        facts.hash = canonical::hash_piece(piece.text);
        if piece.is_bytes {
            facts.tokens = tokens::in_base64(piece.text.len());
        } else {
            facts.size = encoded(piece.text);
            facts.tokens = tokens::in_text(piece.text);
            facts.has_surrogate = piece.text.has_surrogate();
        }
    });

    let mut rest = pieces.as_slice();
    let join = |&Content { text, is_bytes }: &Content| {
        let own;
        (own, rest) = rest.split_at(text.pieces().count());
        let own = || own.iter().map(|(_, facts)| facts);
        let width = if is_bytes { 0 } else { text.width() };
        Facts {
            hash: canonical::hash_long(width, text.len(), own().map(|facts| &facts.hash)),
            size: own().map(|facts| facts.size).sum(),
            tokens: own().map(|facts| facts.tokens).sum(),
            has_surrogate: own().any(|facts| facts.has_surrogate),
        }
    };
    contents.iter().map(join).collect()
}

/// Sweeps, if enough work has been done since the last sweep to pay for it.
pub fn tidy(turn: &Turn<'_>) -> PyResult<()> {
    let memory = lock(turn.py);
    let due = memory.earned > memory.entries.len() * SWEEP_PRICE;
    drop(memory);
    if due {
        forget(turn, cpython::is_sole_owner)?;
    }
    Ok(())
}

/// Forget the remembered strings that nothing else holds.
#[pyfunction]
pub fn sweep(py: Python<'_>) -> PyResult<()> {
    forget(&Turn::new(py), cpython::is_sole_owner)
}

/// Sweeps along with the garbage collector, so that strings go even if no other call comes.
pub fn sweep_when_idle(module: &Bound<'_, PyModule>) -> PyResult<()> {
    let callbacks = module.py().import("gc")?.getattr("callbacks")?;
    let callback = wrap_pyfunction!(on_collection, module)?;
    callbacks.call_method1("append", (callback,)).map(drop)
}

/// Takes no `Turn` and runs no Python code: the collector would swallow a Ctrl+C raised here.
#[pyfunction]
fn on_collection(phase: &str, info: &Bound<'_, PyAny>) -> PyResult<()> {
    let py = info.py();
    if phase == "stop" {
        let is_full = info.get_item(intern!(py, "generation"))?.eq(2)?;
        let is_idle = lock(py).swept.is_none_or(|swept| swept.elapsed() > IDLE);
        if is_full || is_idle {
            take(py, cpython::is_sole_owner);
        }
    }
    Ok(())
}

fn forget(turn: &Turn<'_>, unwanted: impl Fn(&Bound<'_, PyAny>) -> bool) -> PyResult<()> {
    // Giving 50 MB back to the system takes milliseconds.
    for object in take(turn.py, unwanted) {
        drop(object);
        turn.share()?;
    }
    Ok(())
}

fn take<'py>(
    py: Python<'py>,
    unwanted: impl Fn(&Bound<'_, PyAny>) -> bool,
) -> Vec<Bound<'py, PyAny>> {
    let mut memory = lock(py);
    (memory.earned, memory.swept) = (0, Some(Instant::now()));
    let entries = &mut memory.entries;
    let taken = entries
        .extract_if(|_, (object, _)| unwanted(object.bind(py)))
        .map(|(_, (object, _))| object.into_bound(py))
        .collect();
    entries.shrink_to(entries.len() * 4);
    taken
}
