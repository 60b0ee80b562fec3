//! A file's bytes at any offset, whether it is held raw or as base64.

use std::io::{self, Read, Seek, SeekFrom};

use base64::Engine;
use base64::engine::{DecodePaddingMode, GeneralPurposeConfig, Simd};

/// How far into a text its data URI prefix, or its first line, may reach.
const LOOKAHEAD: usize = 1024;
const NOT_A_SYMBOL: u8 = 0xFF;

/// The value of each symbol in the standard and the URL-safe alphabet.
const SEXTETS: [u8; 256] = {
    let symbols = b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
    let mut table = [NOT_A_SYMBOL; 256];
    let mut value = 0;
    while value < 64 {
        table[symbols[value] as usize] = value as u8;
        value += 1;
    }
    table[b'-' as usize] = 62;
    table[b'_' as usize] = 63;
    table
};

/// Where the payload starts: after the comma of a data URI, or else at 0.
pub fn payload_start(text: &[u8]) -> usize {
    let head = &text[..text.len().min(LOOKAHEAD)];
    match head.trim_ascii_start().get(..5) {
        Some(scheme) if scheme.eq_ignore_ascii_case(b"data:") => {
            head.iter().position(|&c| c == b',').map_or(0, |at| at + 1)
        }
        _ => 0,
    }
}

/// The bytes of a whole payload, in either alphabet, with or without padding and white space.
pub fn decode(payload: &[u8]) -> Option<Vec<u8>> {
    let config = GeneralPurposeConfig::new()
        .with_decode_padding_mode(DecodePaddingMode::Indifferent)
        .with_decode_allow_trailing_bits(true);
    let either = |text: &[u8]| {
        let standard = Simd::standard(config).decode(text);
        standard
            .or_else(|_| Simd::url_safe(config).decode(text))
            .ok()
    };
    either(payload).or_else(|| {
        let mut symbols = payload.to_vec();
        symbols.retain(|c| !c.is_ascii_whitespace());
        either(&symbols)
    })
}

pub fn encode(bytes: &[u8]) -> String {
    Simd::standard(GeneralPurposeConfig::new()).encode(bytes)
}

#[derive(Clone, Copy)]
pub enum Source<'a> {
    Raw(&'a [u8]),
    /// Lines of `line` symbols, each followed by `gap` bytes of line break.
    Base64 {
        text: &'a [u8],
        line: usize,
        gap: usize,
    },
}

impl<'a> Source<'a> {
    /// None if the lines are uneven, so that no offset can be worked out.
    pub fn base64(payload: &'a [u8]) -> Option<Self> {
        let mut text = payload.trim_ascii();
        while let [rest @ .., b'=' | b'\r' | b'\n'] = text {
            text = rest;
        }
        let head = &text[..text.len().min(LOOKAHEAD)];
        if !head.contains(&b'\n') {
            let line = text.len().max(1);
            return Some(Self::Base64 { text, line, gap: 0 });
        }
        let line = head.iter().position(u8::is_ascii_whitespace)?;
        let gap = text[line..].iter().position(|c| !c.is_ascii_whitespace())?;
        let last_break = (text.len() / (line + gap) * (line + gap)).checked_sub(gap)?;
        (text[last_break..][..gap] == text[line..][..gap]).then_some(Self::Base64 {
            text,
            line,
            gap,
        })
    }

    pub fn size(&self) -> usize {
        match *self {
            Self::Raw(bytes) => bytes.len(),
            Self::Base64 { text, line, gap } => {
                (text.len() - text.len() / (line + gap) * gap) * 3 / 4
            }
        }
    }

    pub fn byte(&self, at: usize) -> Option<u8> {
        match *self {
            Self::Raw(bytes) => bytes.get(at).copied(),
            Self::Base64 { text, line, gap } => {
                let sextet = |index: usize| {
                    let breaks = if gap == 0 { 0 } else { index / line * gap };
                    let value = SEXTETS[usize::from(*text.get(index.checked_add(breaks)?)?)];
                    (value != NOT_A_SYMBOL).then_some(value)
                };
                if at >= text.len() {
                    return None;
                }
                let (first, shift) = (at / 3 * 4 + at % 3, 2 + at % 3 * 2);
                Some(sextet(first)? << shift | sextet(first + 1)? >> (6 - shift))
            }
        }
    }

    pub fn bytes<const N: usize>(&self, at: usize) -> Option<[u8; N]> {
        let mut bytes = [0; N];
        for (offset, byte) in bytes.iter_mut().enumerate() {
            *byte = self.byte(at.checked_add(offset)?)?;
        }
        Some(bytes)
    }

    pub fn ends_with<const N: usize>(&self, trailer: &[u8; N]) -> bool {
        let start = self.size().checked_sub(N);
        start.and_then(|at| self.bytes(at)).as_ref() == Some(trailer)
    }

    pub fn reader(self) -> impl io::BufRead + Seek {
        io::BufReader::with_capacity(
            32,
            Reader {
                source: self,
                at: 0,
            },
        )
    }
}

struct Reader<'a> {
    source: Source<'a>,
    at: usize,
}

impl Read for Reader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let start = self.at;
        for slot in buffer {
            let Some(byte) = self.source.byte(self.at) else {
                break;
            };
            *slot = byte;
            self.at += 1;
        }
        Ok(self.at - start)
    }
}

impl Seek for Reader<'_> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let at = match to {
            SeekFrom::Start(at) => Some(at),
            SeekFrom::Current(by) => (self.at as u64).checked_add_signed(by),
            SeekFrom::End(by) => (self.source.size() as u64).checked_add_signed(by),
        };
        self.at = at
            .and_then(|at| at.try_into().ok())
            .ok_or(io::ErrorKind::InvalidInput)?;
        Ok(self.at as u64)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_offset_matches_the_decoded_bytes() {
        for size in 0..200 {
            let bytes: Vec<u8> = (0..size).map(|n| (n * 151 + size) as u8).collect();
            let text = encode(&bytes);
            for (line, gap) in [(1000, ""), (76, "\n"), (64, "\r\n"), (7, "\n")] {
                let lines: Vec<_> = text.as_bytes().chunks(line).collect();
                let wrapped = lines.join(gap.as_bytes());
                let source = Source::base64(&wrapped).unwrap();
                let read: Vec<u8> = (0..).map_while(|at| source.byte(at)).collect();
                assert_eq!((source.size(), &read), (size, &bytes));
                assert_eq!(decode(&wrapped).as_ref(), Some(&bytes));
            }
        }
    }
}
