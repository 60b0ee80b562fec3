//! Any text can be read as base64, and reading a file at an offset agrees with decoding it all.
#![no_main]

use bytebudget_core::source::{Source, decode, encode, payload_start};

fn all_of(source: Source) -> Vec<u8> {
    (0..).map_while(|at| source.byte(at)).collect()
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let payload = &data[payload_start(data)..];
    decode(payload);
    if let Some(source) = Source::base64(payload) {
        assert!(all_of(source).len() <= payload.len());
        source.ends_with(b"IEND");
    }

    let [line, gap, file @ ..] = data else { return };
    let text = encode(file);
    let lines: Vec<_> = text.as_bytes().chunks(usize::from(*line) + 4).collect();
    let wrapped = lines.join(["", "\n", "\r\n"][usize::from(gap % 3)].as_bytes());
    let source = Source::base64(&wrapped).unwrap();
    assert_eq!((source.size(), &all_of(source)[..]), (file.len(), file));
    assert_eq!(decode(&wrapped).unwrap(), file);
});
