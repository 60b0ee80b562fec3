//! Sizes agree with serde_json at every width, and sampling stays inside its text.
#![no_main]

use bytebudget_core::{sample, tokens};

use bytebudget_core::escapes::{Encoded, encoded};
use bytebudget_core::text::Text;

fn expected(code_point: u32) -> Encoded {
    let Some(character) = char::from_u32(code_point) else {
        return Encoded { utf8: 6, ascii: 6 }; // a lone surrogate
    };
    let utf8 = serde_json::to_string(&character).unwrap().len() as u64 - 2;
    let escaped = 6 * character.len_utf16() as u64;
    let ascii = if code_point < 0x7f { utf8 } else { escaped };
    Encoded { utf8, ascii }
}

fn check(text: Text, code_points: impl Iterator<Item = u32>) {
    assert_eq!(encoded(text), code_points.map(expected).sum());
    let len = text.len() as u64;
    assert!(tokens::in_text(text) <= 4 * len);
    if len > 0 {
        let texts = [text, text.window(text.len() / 3, 65)];
        let characters = len + texts[1].len() as u64;
        assert!((characters..=13 * characters).contains(&sample::estimate(&texts, true)));
    }
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| match data {
    [0, units @ ..] => {
        let pairs = units.as_chunks().0.iter();
        let units: Vec<_> = pairs.map(|&pair| u16::from_le_bytes(pair)).collect();
        check(Text::Ucs2(&units), units.iter().map(|&unit| unit.into()));
    }
    [1, units @ ..] => {
        let code_point = |&[a, b, c]: &[u8; 3]| u32::from_le_bytes([a, b, c % 0x11, 0]);
        let units: Vec<_> = units.as_chunks().0.iter().map(code_point).collect();
        check(Text::Ucs4(&units), units.iter().copied());
    }
    units => check(Text::Ucs1(units), units.iter().map(|&unit| unit.into())),
});
