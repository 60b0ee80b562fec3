//! Sharing the GIL, and the second core, during one call.
//!
//! An event loop may be waiting for the GIL, so no call keeps it for long. But getting it back from
//! a busy thread takes 5 ms, so short work never lets go.

use std::cell::Cell;
use std::sync::Mutex;
use std::thread;
use std::time::{Duration, Instant};

use pyo3::prelude::*;

const LONGEST_TURN: Duration = Duration::from_millis(1);
/// Work expected to take less is done in place.
const WORTH_A_THREAD: Duration = Duration::from_micros(200);

/// How long this call has held the GIL.
pub struct Turn<'py> {
    pub py: Python<'py>,
    /// Unset until the first `share`, so that small calls never read the clock.
    since: Cell<Option<Instant>>,
}

impl<'py> Turn<'py> {
    pub fn new(py: Python<'py>) -> Self {
        let since = Cell::new(None);
        Self { py, since }
    }

    /// Lets other threads and signal handlers run, if they have waited long enough.
    pub fn share(&self) -> PyResult<()> {
        match self.since.get() {
            Some(since) if since.elapsed() < LONGEST_TURN => return Ok(()),
            // Without the nap we would retake the GIL before a waiting thread had woken.
            Some(_) => self.py.detach(|| thread::sleep(Duration::from_micros(20))),
            None => {}
        }
        self.since.set(Some(Instant::now()));
        self.py.check_signals()
    }

    /// Does `work` on every task: without the GIL and on two threads, if it is `expected` to be long.
    pub fn for_each<T: Send>(
        &self,
        tasks: &mut [T],
        expected: Duration,
        work: impl Fn(&mut T) + Sync,
    ) {
        if expected < WORTH_A_THREAD {
            tasks.iter_mut().for_each(work);
        } else {
            self.py.detach(|| on_two_threads(tasks, &work));
            self.since.set(Some(Instant::now()));
        }
    }
}

/// The thread lasts for this call only: a pool would not survive `fork`.
fn on_two_threads<T: Send>(tasks: &mut [T], work: &(impl Fn(&mut T) + Sync)) {
    let batches = Mutex::new(tasks.chunks_mut(tasks.len() / 128 + 1));
    let next = || batches.lock().ok()?.next();
    let drain = || std::iter::from_fn(next).flatten().for_each(work);
    thread::scope(|scope| {
        // If no thread can be started, this one does it all.
        let _ = thread::Builder::new().spawn_scoped(scope, drain);
        drain();
    });
}
