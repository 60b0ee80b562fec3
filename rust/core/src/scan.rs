//! The one pass over long strings, which hashes and sizes each piece while it is in the cache.

use std::sync::Mutex;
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
    let mut pieces = Vec::with_capacity(contents.len());
    for &content in contents {
        let cut = content.text.pieces();
        pieces.extend(cut.map(|text| (Content { text, ..content }, Facts::default())));
    }
    let work = |(piece, facts): &mut (Content, Facts)| {
        facts.hash = digest::hash_piece(piece.text);
        if piece.is_bytes {
            facts.tokens = tokens::in_base64(piece.text.len());
        } else {
            facts.size = encoded(piece.text);
            facts.tokens = tokens::in_text(piece.text);
            facts.has_surrogate = piece.text.has_surrogate();
        }
    };
    if stored_bytes(contents) < WORTH_A_THREAD {
        pieces.iter_mut().for_each(work);
    } else {
        on_two_threads(&mut pieces, work);
    }

    let mut rest = pieces.as_slice();
    let join = |&Content { text, is_bytes }: &Content| {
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
    contents.iter().map(join).collect()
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
