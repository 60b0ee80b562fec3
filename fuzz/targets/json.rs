//! The scanner takes what serde_json takes, reads the same values, and has spans that are items.
#![no_main]

use bytebudget_core::json::{Token, read};
use serde_json::{Map, Value, from_slice};

/// None if a literal in it is no value that Rust has.
fn build(body: &[u8], first: &Token, rest: &mut std::slice::Iter<Token>) -> Option<Value> {
    let text = |bytes: &[u8]| Value::from(std::str::from_utf8(bytes).unwrap());
    Some(match first {
        Token::Null => Value::Null,
        Token::Bool(flag) => (*flag).into(),
        Token::Int(0) => return None, // serde_json reads -0 as a float
        Token::Int(int) => (*int).into(),
        Token::Float(float) => (*float).into(),
        Token::Str(bytes) => text(bytes),
        Token::Blob(range) => text(&body[range.clone()]),
        Token::Literal(written) => from_slice(written).ok()?,
        Token::Close => panic!("nothing is open"),
        Token::Open { is_dict } => {
            let mut items = Vec::new();
            while let Some(token) = rest.next().filter(|token| **token != Token::Close) {
                items.push(build(body, token, rest)?);
            }
            if !is_dict {
                return Some(items.into());
            }
            let entry = |pair: &[Value]| (pair[0].as_str().unwrap().to_owned(), pair[1].clone());
            items.chunks(2).map(entry).collect::<Map<_, _>>().into()
        }
    })
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    // A blob is longer than the inputs that a fuzzer tries first, so one byte stands for one.
    let runs: Vec<_> = data.split(|&byte| byte == 0).take(20).collect();
    let body = runs.join(&b"iVBO".repeat(600)[..]);
    let (ours, theirs) = (read(&body, true), from_slice::<Value>(&body));
    let Ok(document) = ours else {
        return assert!(theirs.is_err());
    };
    let mut tokens = document.tokens.iter();
    let Some(value) = build(&body, tokens.next().unwrap(), &mut tokens) else {
        return;
    };
    match theirs {
        Ok(theirs) => assert_eq!(value, theirs),
        Err(error) => return assert!(error.to_string().contains("recursion limit")),
    }
    for span in document.spans.into_iter().flatten() {
        from_slice::<Value>(&body[span]).unwrap();
    }
});
