//! The one pass over long strings, which hashes and sizes each piece while it is in the cache.

use std::panic::resume_unwind;
use std::sync::Mutex;
use std::sync::mpsc::channel;
use std::thread;

use crate::digest::{self, Digest};
use crate::escapes::{Encoded, encoded};
use crate::text::Text;
use crate::tokens;

/// All that the index needs of a long string, or of bytes.
#[derive(Clone, Copy, Default)]
pub struct Facts {
    pub hash: Digest,
    /// Without the quotes. Zero for bytes, whose length tells their size.
    pub size: Encoded,
    pub tokens: u64,
    pub has_surrogate: bool,
}

#[derive(Clone, Copy)]
pub struct Content<'a> {
    pub text: Text<'a>,
    pub is_bytes: bool,
}

/// Fewer bytes than this are scanned sooner than a thread starts.
pub const WORTH_A_THREAD: usize = 400_000;

pub fn scan(contents: &[Content]) -> Vec<Facts> {
    let is_long = stored_bytes(contents) >= WORTH_A_THREAD;
    let ((), facts) = scan_as_found(is_long, |found| contents.iter().copied().for_each(found));
    facts
}

/// Scans all that `search` finds, in order. A second thread starts on it while the search goes on.
pub fn scan_as_found<'a, T>(
    is_long: bool,
    search: impl FnOnce(&mut dyn FnMut(Content<'a>)) -> T,
) -> (T, Vec<Facts>) {
    let (sender, receiver) = channel::<(usize, Content)>();
    let receiver = Mutex::new(receiver);
    let drain = || -> Vec<(usize, Facts)> {
        let pieces = std::iter::from_fn(|| receiver.lock().ok()?.recv().ok());
        pieces
            .map(|(number, piece)| (number, scan_piece(piece)))
            .collect()
    };
    let (mut contents, mut count) = (Vec::new(), 0);
    let (result, mut pieces) = thread::scope(|scope| {
        // If no thread can be started, this one does it all.
        let helper = is_long.then(|| thread::Builder::new().spawn_scoped(scope, drain));
        let result = search(&mut |content| {
            contents.push(content);
            for text in content.text.pieces() {
                let _ = sender.send((count, Content { text, ..content }));
                count += 1;
            }
        });
        drop(sender);
        let mut pieces = drain();
        if let Some(Ok(helper)) = helper {
            pieces.extend(helper.join().unwrap_or_else(|panic| resume_unwind(panic)));
        }
        (result, pieces)
    });

    pieces.sort_by_key(|&(number, _)| number);
    let mut rest = pieces.as_slice();
    let join = |Content { text, is_bytes }| {
        let own;
        (own, rest) = rest.split_at(text.pieces().count());
        let own = || own.iter().map(|(_, facts)| facts);
        let width = if is_bytes { 0 } else { text.width() };
        Facts {
            hash: digest::hash_long(width, text.len(), own().map(|facts| &facts.hash)),
            size: own().map(|facts| facts.size).sum(),
            tokens: own().map(|facts| facts.tokens).sum(),
            has_surrogate: own().any(|facts| facts.has_surrogate),
        }
    };
    (result, contents.into_iter().map(join).collect())
}

fn scan_piece(Content { text, is_bytes }: Content) -> Facts {
    let hash = digest::hash_piece(text);
    if is_bytes {
        let tokens = tokens::in_base64(text.len());
        return Facts {
            hash,
            tokens,
            ..Facts::default()
        };
    }
    Facts {
        hash,
        size: encoded(text),
        tokens: tokens::in_text(text),
        has_surrogate: text.has_surrogate(),
    }
}

pub fn stored_bytes(contents: &[Content]) -> usize {
    contents.iter().map(|each| each.text.raw().len()).sum()
}

/// The second thread lasts for this call only: a pool would not survive `fork`.
pub fn on_two_threads<T: Send>(tasks: &mut [T], work: impl Fn(&mut T) + Sync) {
    let batches = Mutex::new(tasks.chunks_mut(tasks.len() / 128 + 1));
    let next = || batches.lock().ok()?.next();
    let drain = || std::iter::from_fn(next).flatten().for_each(&work);
    thread::scope(|scope| {
        // If no thread can be started, this one does it all.
        let _ = thread::Builder::new().spawn_scoped(scope, drain);
        drain();
    });
}
