//! A file has the same header raw and as base64.
#![no_main]

use bytebudget_core::{header, source};

libfuzzer_sys::fuzz_target!(|file: &[u8]| {
    header::from_base64(file);
    let text = source::encode(file);
    let lines: Vec<_> = text.as_bytes().chunks(76).collect();
    let raw = header::from_bytes(file);
    assert_eq!(header::from_base64(text.as_bytes()), raw);
    assert_eq!(header::from_base64(&lines.join(&b'\n')), raw);
});
