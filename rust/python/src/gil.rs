//! Sharing the GIL during one call.
//!
//! An event loop may be waiting for the GIL, so no call keeps it for long. But getting it back from
//! a busy thread takes 5 ms, so short work never lets go.

use std::cell::Cell;
use std::thread;
use std::time::{Duration, Instant};

use pyo3::prelude::*;

const LONGEST_HOLD: Duration = Duration::from_millis(1);

/// How long this call has held the GIL.
pub struct GilTimer<'py> {
    pub py: Python<'py>,
    /// Unset until the first `share`, so that small calls never read the clock.
    since: Cell<Option<Instant>>,
}

impl<'py> GilTimer<'py> {
    pub fn new(py: Python<'py>) -> Self {
        let since = Cell::new(None);
        Self { py, since }
    }

    /// Lets other threads and signal handlers run, if they have waited long enough.
    pub fn share(&self) -> PyResult<()> {
        match self.since.get() {
            Some(since) if since.elapsed() < LONGEST_HOLD => return Ok(()),
            // Without the nap we would retake the GIL before a waiting thread had woken.
            Some(_) => self.py.detach(|| thread::sleep(Duration::from_micros(20))),
            None => {}
        }
        self.since.set(Some(Instant::now()));
        self.py.check_signals()
    }

    /// Runs `work`, without the GIL if it `is_long`.
    pub fn run<T: Send>(&self, is_long: bool, work: impl Send + FnOnce() -> T) -> T {
        if !is_long {
            return work();
        }
        let result = self.py.detach(work);
        self.since.set(Some(Instant::now()));
        result
    }
}
