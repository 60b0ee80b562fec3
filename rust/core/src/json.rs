//! Reads a serialised request into tokens. The files in it, which are nearly all of its bytes, are
//! hashed where they lie and never copied.

use std::borrow::Cow;
use std::fmt;
use std::ops::Range;

use jiter::{Jiter, JiterError, JiterErrorType, JsonErrorType, Peek};

use crate::scan::{Content, Facts, WORTH_A_THREAD, scan_as_found};
use crate::text::Text;
use crate::{MAX_DEPTH, MAX_VALUES};

/// A shorter string is copied sooner than it is stood in for.
const SMALLEST_BLOB: usize = 2048;
/// Where the wire formats keep a file's content. Under any other key a string may be text.
const FILE_KEYS: [&str; 8] = [
    "data",
    "bytes",
    "url",
    "image_url",
    "audio_url",
    "document_url",
    "file_data",
    "result",
];

#[derive(Debug, PartialEq)]
pub enum Token<'a> {
    Null,
    Bool(bool),
    Int(i64),
    Float(f64),
    /// A key or a value, as UTF-8.
    Str(Cow<'a, [u8]>),
    /// Where a data URI or base64 lies, without its quotes. It is ASCII, and has no escapes.
    Blob(Range<usize>),
    /// JSON that has no Rust type: a huge integer, or a string with half of a surrogate pair. Only
    /// its end has been looked for, so it may still be invalid.
    Literal(&'a [u8]),
    /// In a dict, keys and values then alternate.
    Open {
        is_dict: bool,
    },
    Close,
}

#[derive(Default)]
pub struct Document<'a> {
    pub tokens: Vec<Token<'a>>,
    /// For each `Blob`, in order.
    pub blobs: Vec<Facts>,
    /// For each entry of the root, where its own items lie.
    pub spans: Vec<Vec<Range<usize>>>,
}

#[derive(Debug)]
pub enum Error {
    /// The problem, and at which byte. It quotes no text from the body.
    Invalid(String, usize),
    TooDeep,
    TooManyValues,
}

impl fmt::Display for Error {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Invalid(problem, at) => write!(out, "not valid JSON: {problem} at byte {at}"),
            Self::TooDeep => write!(out, "nested too deeply: over {MAX_DEPTH} levels"),
            Self::TooManyValues => write!(out, "past the limit of {MAX_VALUES} values"),
        }
    }
}

pub fn read(body: &[u8], two_threads: bool) -> Result<Document<'_>, Error> {
    let (document, blobs) =
        scan_as_found(two_threads && body.len() >= WORTH_A_THREAD, |found_blob| {
            let mut reader = Reader {
                body,
                jiter: Jiter::new(body).with_allow_inf_nan(), // so that the error can name them
                offset: 0,
                is_file_key: false,
                found_blob,
                document: Document::default(),
            };
            reader.run().map(|()| reader.document)
        });
    let (mut document, mut blobs) = (document?, blobs.into_iter());
    // Only the scan has seen all of each, and so shows which are ASCII.
    for token in &mut document.tokens {
        if let Token::Blob(range) = token {
            match blobs.next() {
                Some(facts) if facts.size.ascii == range.len() as u64 => document.blobs.push(facts),
                _ => *token = Token::Str(Cow::Borrowed(&body[range.clone()])),
            }
        }
    }
    Ok(document)
}

struct Reader<'a, 'b> {
    body: &'a [u8],
    jiter: Jiter<'a>,
    /// Where in `body` the data of `jiter` starts.
    offset: usize,
    is_file_key: bool,
    found_blob: &'b mut dyn FnMut(Content<'a>),
    document: Document<'a>,
}

impl<'a> Reader<'a, '_> {
    /// Keeps its own stack, so that depth costs none of the thread's.
    fn run(&mut self) -> Result<(), Error> {
        // For each open container, whether it is a dict, and where it starts.
        let mut stack: Vec<(bool, usize)> = Vec::new();
        for _ in 0..MAX_VALUES {
            let peek = self.with(Jiter::peek)?;
            let mut start = self.position();
            if stack.len() == 1 {
                self.document.spans.push(Vec::new());
            }
            let mut is_new = matches!(peek, Peek::Object | Peek::Array);
            if !is_new {
                let token = self.scalar(peek)?;
                self.document.tokens.push(token);
            } else if stack.len() == MAX_DEPTH {
                return Err(Error::TooDeep);
            } else {
                let is_dict = peek == Peek::Object;
                self.document.tokens.push(Token::Open { is_dict });
                stack.push((is_dict, start));
            }
            loop {
                let end = self.position();
                if let (2, false, Some(spans)) =
                    (stack.len(), is_new, self.document.spans.last_mut())
                {
                    spans.push(start..end);
                }
                let Some(&(is_dict, opened_at)) = stack.last() else {
                    return self.with(Jiter::finish);
                };
                if self.next_item(is_dict, is_new)? {
                    break;
                }
                self.document.tokens.push(Token::Close);
                stack.pop();
                (start, is_new) = (opened_at, false);
            }
        }
        Err(Error::TooManyValues)
    }

    /// Moves to a container's next value, past its key if it has one. False at the end.
    fn next_item(&mut self, is_dict: bool, is_first: bool) -> Result<bool, Error> {
        self.is_file_key = false;
        if !is_dict {
            let step = if is_first {
                Jiter::known_array
            } else {
                Jiter::array_step
            };
            return Ok(self.with(step)?.is_some());
        }
        let (body, step) = (
            self.body,
            if is_first {
                Jiter::known_object
            } else {
                Jiter::next_key
            },
        );
        let before = self.position();
        let key = match step(&mut self.jiter).map(|key| key.map(|key| kept(body, key))) {
            Ok(Some(key)) => key,
            Ok(None) => return Ok(false),
            Err(error) if is_about_a_surrogate(&error) => return self.literal_key(before),
            Err(error) => return Err(self.explained(&error)),
        };
        self.is_file_key = FILE_KEYS.iter().any(|name| name.as_bytes() == &*key);
        self.document.tokens.push(Token::Str(key));
        Ok(true)
    }

    fn scalar(&mut self, peek: Peek) -> Result<Token<'a>, Error> {
        match peek {
            Peek::Null => self.with(Jiter::known_null).map(|()| Token::Null),
            Peek::True | Peek::False => self.with(|jiter| jiter.known_bool(peek)).map(Token::Bool),
            Peek::String => self.string(),
            _ => self.number(peek),
        }
    }

    fn number(&mut self, peek: Peek) -> Result<Token<'a>, Error> {
        let start = self.position();
        self.with(|jiter| jiter.known_number_bytes(peek).map(drop))?;
        let bytes = &self.body[start..self.position()];
        let written = String::from_utf8_lossy(bytes);
        if bytes
            .iter()
            .all(|&byte| byte == b'-' || byte.is_ascii_digit())
        {
            return Ok(written.parse().map_or(Token::Literal(bytes), Token::Int));
        }
        match written.parse::<f64>() {
            Ok(float) if float.is_finite() => Ok(Token::Float(float)),
            _ => Err(Error::Invalid(
                format!("{written:.40} is not finite"),
                start,
            )),
        }
    }

    fn string(&mut self) -> Result<Token<'a>, Error> {
        let (body, start) = (self.body, self.position());
        let text = match self.jiter.known_str().map(|text| kept(body, text)) {
            Ok(text) => text,
            Err(error) if is_about_a_surrogate(&error) => return self.literal_string(start),
            Err(error) => return Err(self.explained(&error)),
        };
        if let Cow::Borrowed(bytes) = text
            && self.is_file_key
            && bytes.len() >= SMALLEST_BLOB
            && (Text::Ucs1(bytes).is_data_uri() || Text::Ucs1(bytes).is_base64())
        {
            let (text, is_bytes) = (Text::Ucs1(bytes), false);
            (self.found_blob)(Content { text, is_bytes });
            return Ok(Token::Blob(start + 1..start + 1 + bytes.len()));
        }
        Ok(Token::Str(text))
    }

    /// JavaScript writes these when it cuts a string inside an emoji. jiter cannot step over one.
    fn literal_string(&mut self, start: usize) -> Result<Token<'a>, Error> {
        let mut end = start + 1;
        loop {
            match self.body.get(end) {
                Some(b'"') => break,
                Some(&byte) => end += if byte == b'\\' { 2 } else { 1 },
                None => return Err(Error::Invalid("a string has no end".into(), start)),
            }
        }
        self.resume_at(end + 1);
        Ok(Token::Literal(&self.body[start..self.offset]))
    }

    /// The same for the first key after `before`, with its colon.
    fn literal_key(&mut self, before: usize) -> Result<bool, Error> {
        let gap = self.body[before..].iter().take_while(|&&byte| byte != b'"');
        let key = self.literal_string(before + gap.count())?;
        self.document.tokens.push(key);
        let rest = self.body[self.offset..].iter();
        let colon = self.offset + rest.take_while(|byte| b" \t\r\n".contains(byte)).count();
        if self.body.get(colon) != Some(&b':') {
            return Err(Error::Invalid("expected `:`".into(), colon));
        }
        self.resume_at(colon + 1);
        Ok(true)
    }

    fn resume_at(&mut self, offset: usize) {
        (self.offset, self.jiter) = (offset, Jiter::new(&self.body[offset..]));
    }

    fn position(&self) -> usize {
        self.offset + self.jiter.current_index()
    }

    fn with<T>(
        &mut self,
        step: impl FnOnce(&mut Jiter<'a>) -> Result<T, JiterError>,
    ) -> Result<T, Error> {
        step(&mut self.jiter).map_err(|error| self.explained(&error))
    }

    fn explained(&self, error: &JiterError) -> Error {
        Error::Invalid(error.error_type.to_string(), self.offset + error.index)
    }
}

/// jiter lends a string from the body if it has no escapes, and otherwise from a buffer of its own.
fn kept<'a>(body: &'a [u8], text: &str) -> Cow<'a, [u8]> {
    let start = text.as_ptr().addr().wrapping_sub(body.as_ptr().addr());
    match body.get(start..).and_then(|rest| rest.get(..text.len())) {
        Some(bytes) => Cow::Borrowed(bytes),
        None => Cow::Owned(text.into()),
    }
}

fn is_about_a_surrogate(error: &JiterError) -> bool {
    use JsonErrorType::{LoneLeadingSurrogateInHexEscape, UnexpectedEndOfHexEscape};
    matches!(
        error.error_type,
        JiterErrorType::JsonError(LoneLeadingSurrogateInHexEscape | UnexpectedEndOfHexEscape)
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spans_are_those_of_the_items_of_each_entry() {
        let body = br#"{"a": 1, "b": [ {"c": []} ,"\udc97", [2] ], "d": []}"#;
        let spans = read(body, true).unwrap().spans;
        let items: Vec<_> = spans[1].iter().map(|span| &body[span.clone()]).collect();
        assert_eq!(items, [&br#"{"c": []}"#[..], br#""\udc97""#, b"[2]"]);
        assert_eq!((spans.len(), spans[0].len(), spans[2].len()), (3, 0, 0));
    }

    #[test]
    fn only_a_files_content_is_a_blob() {
        let long = "iVBO".repeat(SMALLEST_BLOB);
        let blobs = |key, text: &str| {
            let body = format!(r#"{{"{key}": "{text}"}}"#);
            read(body.as_bytes(), true).unwrap().blobs.len()
        };
        assert_eq!(blobs("data", &long), 1);
        assert_eq!(blobs("text", &long), 0);
        assert_eq!(blobs("data", &format!("{long}\\n")), 0);
        assert_eq!(blobs("data", &format!("{long}é")), 0);
    }

    #[test]
    fn what_is_not_json_is_an_error() {
        for body in [
            "",
            "[1,]",
            "{\"a\" 1}",
            "[NaN]",
            "1e999",
            "[] []",
            "\"\\udc97",
        ] {
            assert!(read(body.as_bytes(), true).is_err(), "{body}");
        }
        assert!(matches!(
            read(&[b'['; MAX_DEPTH + 1], true),
            Err(Error::TooDeep)
        ));
    }
}
