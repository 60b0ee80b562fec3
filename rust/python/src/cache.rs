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

use bytebudget_core::digest::LONG;
use bytebudget_core::scan::{self, Content, Facts};
use bytebudget_core::text::Text;

use crate::cpython;
use crate::gil::GilTimer;
use crate::raw::Blob;
use crate::walk::{Leaf, RequestError, Visitor, walk};

/// When it is full of strings still in use, the cache starts again.
const MAX_ENTRIES: usize = 220_000;
/// Bounds the working memory for strings being scanned.
const BATCH: usize = 1024;

/// A sweep looks at every entry, so it waits until this much has been earned for each. Scanning
/// earns one a byte, so a big string brings a sweep at once.
const SWEEP_PRICE: usize = 512;
const EARNED_BY_A_LOOK_UP: usize = 16;
/// With no sweep for this long, the next garbage collection of any size brings one.
const IDLE: Duration = Duration::from_secs(5);

struct Cache {
    entries: FxHashMap<usize, (Py<PyAny>, Facts)>,
    earned: usize,
    swept: Option<Instant>,
}

fn lock(_: Python<'_>) -> MutexGuard<'static, Cache> {
    static CACHE: Mutex<Cache> = Mutex::new(Cache {
        entries: FxHashMap::with_hasher(FxBuildHasher),
        earned: 0,
        swept: None,
    });
    CACHE.lock().unwrap_or_else(PoisonError::into_inner)
}

fn address(object: &Bound<'_, PyAny>) -> usize {
    object.as_ptr().addr()
}

pub fn get(object: &Bound<'_, PyAny>) -> Option<Facts> {
    if let Ok(blob) = object.cast_exact::<Blob>() {
        return Some(blob.get().facts);
    }
    let mut cache = lock(object.py());
    cache.earned += EARNED_BY_A_LOOK_UP;
    Some(cache.entries.get(&address(object))?.1)
}

/// The facts of one `str` or `bytes`.
pub fn get_or_scan<'py>(timer: &GilTimer<'py>, object: &Bound<'py, PyAny>) -> PyResult<Facts> {
    match get(object) {
        Some(facts) => Ok(facts),
        None => Ok(scan_all(timer, std::slice::from_ref(object))?[0]),
    }
}

/// Scans all that is new in `root` together, which is faster than one string at a time.
pub fn prefetch<'py>(timer: &GilTimer<'py>, root: &Bound<'py, PyAny>) -> PyResult<()> {
    let unknown = FxHashMap::default();
    let mut prefetch = Prefetch { timer, unknown };
    match walk(timer, "", root, &mut prefetch) {
        // The caller's own walk will come to the same fault, and knows its path.
        Err(error) if error.is_instance_of::<RequestError>(timer.py) => Ok(()),
        walked => walked.and_then(|()| prefetch.flush()),
    }
}

struct Prefetch<'a, 'py> {
    timer: &'a GilTimer<'py>,
    unknown: FxHashMap<usize, Bound<'py, PyAny>>,
}

impl Prefetch<'_, '_> {
    fn flush(&mut self) -> PyResult<()> {
        let objects: Vec<_> = self.unknown.drain().map(|(_, object)| object).collect();
        scan_all(self.timer, &objects).map(drop)
    }
}

impl<'py> Visitor<'py> for Prefetch<'_, 'py> {
    fn value(&mut self, value: Leaf<'_, 'py>) -> PyResult<()> {
        if value.scalar.content_len() >= LONG && get(value.object).is_none() {
            self.unknown
                .insert(address(value.object), value.object.clone());
            if self.unknown.len() == BATCH {
                self.flush()?;
            }
        }
        Ok(())
    }
}

fn scan_all<'py>(timer: &GilTimer<'py>, objects: &[Bound<'py, PyAny>]) -> PyResult<Vec<Facts>> {
    let contents = objects.iter().map(content_of);
    let contents = contents.collect::<PyResult<Vec<_>>>()?;
    let stored = scan::stored_bytes(&contents);
    let facts = timer.run(stored >= scan::WORTH_A_THREAD, || scan::scan(&contents));

    lock(timer.py).earned += stored;
    tidy(timer)?;
    if lock(timer.py).entries.len() + objects.len() > MAX_ENTRIES {
        forget(timer, |_| true)?;
    }
    let mut cache = lock(timer.py);
    for ((object, content), facts) in objects.iter().zip(contents).zip(&facts) {
        let exact = object.is_exact_instance_of::<PyString>() || content.is_bytes;
        if exact && content.text.len() >= LONG {
            let entry = (object.clone().unbind(), *facts);
            cache.entries.insert(address(object), entry);
        }
    }
    Ok(facts)
}

fn content_of<'a>(object: &'a Bound<'_, PyAny>) -> PyResult<Content<'a>> {
    let (text, is_bytes) = match object.cast_exact::<PyBytes>() {
        Ok(bytes) => (Text::Ucs1(bytes.as_bytes()), true),
        Err(_) => (cpython::text(object.cast()?)?, false),
    };
    Ok(Content { text, is_bytes })
}

/// Sweeps, if enough work has been done since the last sweep to pay for it.
pub fn tidy(timer: &GilTimer<'_>) -> PyResult<()> {
    let cache = lock(timer.py);
    let due = cache.earned > cache.entries.len() * SWEEP_PRICE;
    drop(cache);
    if due {
        forget(timer, cpython::is_sole_owner)?;
    }
    Ok(())
}

/// Forget the remembered strings that nothing else holds.
#[pyfunction]
pub fn sweep(py: Python<'_>) -> PyResult<()> {
    forget(&GilTimer::new(py), cpython::is_sole_owner)
}

/// Sweeps along with the garbage collector, so that strings go even if no other call comes.
pub fn sweep_when_idle(module: &Bound<'_, PyModule>) -> PyResult<()> {
    let callbacks = module.py().import("gc")?.getattr("callbacks")?;
    let callback = wrap_pyfunction!(on_collection, module)?;
    callbacks.call_method1("append", (callback,)).map(drop)
}

/// Takes no `GilTimer` and runs no Python code: the collector would swallow a Ctrl+C raised here.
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

fn forget(timer: &GilTimer<'_>, unwanted: impl Fn(&Bound<'_, PyAny>) -> bool) -> PyResult<()> {
    // Giving 50 MB back to the system takes milliseconds.
    for object in take(timer.py, unwanted) {
        drop(object);
        timer.share()?;
    }
    Ok(())
}

fn take<'py>(
    py: Python<'py>,
    unwanted: impl Fn(&Bound<'_, PyAny>) -> bool,
) -> Vec<Bound<'py, PyAny>> {
    let mut cache = lock(py);
    (cache.earned, cache.swept) = (0, Some(Instant::now()));
    let entries = &mut cache.entries;
    let taken = entries
        .extract_if(|_, (object, _)| unwanted(object.bind(py)))
        .map(|(_, (object, _))| object.into_bound(py))
        .collect();
    entries.shrink_to(entries.len() * 4);
    taken
}
