//! The bytes that a digest is the hash of. Users store digests: any change here, to `LONG` or to
//! `Text::pieces` needs a new version in the keys below.
//!
//! | value | bytes |
//! |---|---|
//! | null, true, false | `n`, `t`, `f` |
//! | 64-bit int | `i`, 8 bytes |
//! | other number | `d`, its JSON as a string |
//! | short string | its width (1, 2 or 4), a length byte, its units |
//! | long string, bytes | `s`, the hash of its width (0 for bytes), its length and its pieces' hashes |
//! | list | `[`, the items, `]` |
//! | dict | `{`, each key and value, sorted as bytes, `}` |
//!
//! Numbers and units are little-endian. When the inside of a container passes `FOLD` bytes, `#` and
//! its hash replace it. No value's bytes are a prefix of another's, so different values differ.

use std::ops::Range;

use blake3::Hasher;

use crate::text::Text;

#[cfg(target_endian = "big")]
compile_error!("digests hash strings as they lie in memory, which must be little-endian");

pub type Digest = [u8; 32];

const VALUE_KEY: &[u8; 32] = b"bytebudget digest v1: a value   ";
const STRING_KEY: &[u8; 32] = b"bytebudget digest v1: a string  ";
const CHAIN_KEY: &[u8; 32] = b"bytebudget digest v1: a chain   ";

/// A string of this many characters is hashed on its own, so that its hash can be remembered.
pub const LONG: usize = 128;
const FOLD: usize = 4096;

pub fn hash_piece(piece: Text) -> Digest {
    blake3::hash(piece.raw()).into()
}

pub fn hash_long<'a>(width: u8, len: usize, pieces: impl Iterator<Item = &'a Digest>) -> Digest {
    let mut hasher = Hasher::new_keyed(STRING_KEY);
    hasher.update(&[width]).update(&(len as u64).to_le_bytes());
    for piece in pieces {
        hasher.update(piece);
    }
    hasher.finalize().into()
}

pub fn first_link(seed: &[u8]) -> Digest {
    blake3::keyed_hash(CHAIN_KEY, seed).into()
}

pub fn next_link(previous: &Digest, digest: &[u8]) -> Digest {
    blake3::keyed_hash(previous, digest).into()
}

/// One value, written as it is walked.
#[derive(Default)]
pub(crate) struct Canonical {
    bytes: Vec<u8>,
    /// Where the entries of the open dicts lie.
    entries: Vec<Range<usize>>,
}

impl Canonical {
    pub fn len(&self) -> usize {
        self.bytes.len()
    }

    pub fn truncate(&mut self, len: usize) {
        self.bytes.truncate(len);
    }

    pub fn null(&mut self) {
        self.bytes.push(b'n');
    }

    pub fn bool(&mut self, flag: bool) {
        self.bytes.push(if flag { b't' } else { b'f' });
    }

    pub fn int(&mut self, int: i64) {
        self.bytes.push(b'i');
        self.bytes.extend(int.to_le_bytes());
    }

    /// The number's JSON must follow, as a string.
    pub fn number(&mut self) {
        self.bytes.push(b'd');
    }

    #[inline(always)]
    pub fn short(&mut self, text: Text) {
        debug_assert!(text.len() < LONG);
        self.bytes.extend([text.width(), text.len() as u8]);
        self.bytes.extend_from_slice(text.raw());
    }

    pub fn long(&mut self, hash: &Digest) {
        self.bytes.push(b's');
        self.bytes.extend_from_slice(hash);
    }

    pub fn open(&mut self, is_dict: bool) {
        self.bytes.push(if is_dict { b'{' } else { b'[' });
    }

    /// Ends the dict entry that began at `start`.
    pub fn end_entry(&mut self, start: usize) {
        self.entries.push(start..self.bytes.len());
    }

    /// Ends an item of the list that was opened at `start`.
    pub fn end_item(&mut self, start: usize) {
        self.fold(start + 1);
    }

    pub fn close_list(&mut self) {
        self.bytes.push(b']');
    }

    /// Closes the dict that was opened at `start`, and has `len` entries.
    pub fn close_dict(&mut self, start: usize, len: usize) {
        let (first, end) = (self.entries.len() - len, self.bytes.len());
        let (entries, bytes) = (&mut self.entries[first..], &mut self.bytes);
        entries.sort_unstable_by(|a, b| bytes[a.clone()].iter().cmp(&bytes[b.clone()]));
        if !entries.is_sorted_by_key(|entry| entry.start) {
            for entry in entries {
                bytes.extend_from_within(entry.clone());
            }
            bytes.drain(start + 1..end);
        }
        self.entries.truncate(first);
        self.fold(start + 1);
        self.bytes.push(b'}');
    }

    /// Replaces the list `[{"text": s, "type": _}]` opened at `start` by `s`, which is `len` bytes.
    pub fn unwrap_text_block(&mut self, start: usize, len: usize) {
        self.bytes.drain(start..start + b"[{\x01\x04text".len());
        self.bytes.truncate(start + len);
    }

    /// Keeps the buffer small, and the sorting of nested dicts linear.
    fn fold(&mut self, start: usize) {
        if self.bytes.len() - start > FOLD {
            let hash = blake3::hash(&self.bytes[start..]);
            self.bytes.truncate(start);
            self.bytes.push(b'#');
            self.bytes.extend_from_slice(hash.as_bytes());
        }
    }

    /// The value's digest. The next value can then be written.
    pub fn finish(&mut self) -> Digest {
        let digest = blake3::keyed_hash(VALUE_KEY, &self.bytes).into();
        self.bytes.clear();
        digest
    }
}
