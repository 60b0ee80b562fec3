//! Token estimates without a vocabulary.
//!
//! Tokens mostly start where one kind of character follows another: a letter after a digit, a
//! capital after a small letter. So an ASCII character costs by its class and the one before it,
//! and any other by its script. Costs are in hundredths of a token, fitted by least squares to
//! o200k_base on prose, code, JSON, numbers, base64 and twenty languages.

use crate::sample::scramble;
use crate::text::{Text, with_units};

#[derive(Clone, Copy)]
enum Class {
    Vowel,
    Consonant,
    RareConsonant,
    Capital,
    Digit,
    Space,
    Newline,
    Punctuation,
    NotAscii,
}

/// A row for the class of the character before, and a column for this one's, in `Class` order.
#[rustfmt::skip]
const COSTS: [[u8; 8]; 10] = [
    [  9,   0,   0, 105,  95,  97, 104,  97],
    [  7,   6,  28, 109,  95,  80, 109,  73],
    [ 17,  21,  55, 108, 107, 102, 101,  93],
    [  0,  31,  50,  13, 121,  93, 100,  98],
    [ 97,  95, 107, 120,  34, 102,  98,  91],
    [  0,   0,   4,   0, 102,  32,   1,  36],
    [101, 103, 101, 104,  98, 120,   1,  93],
    [ 52,  66,  40,  65,  92,  84,  10,  18],
    [ 25,  27,  34,  99, 100,  66,  71, 102],
    [  7,   1,  12,  13,  24,   1,   8,   3], // REPEAT
];
/// The row for a character that is the same as the one before.
const REPEAT: usize = 9;

const CLASSES: [Class; 128] = {
    let mut classes = [Class::Punctuation; 128];
    let mut unit = 0;
    while unit < 128 {
        classes[unit] = match unit as u8 {
            b'a' | b'e' | b'i' | b'o' | b'u' => Class::Vowel,
            b'j' | b'k' | b'q' | b'v'..=b'z' => Class::RareConsonant,
            b'b'..=b't' => Class::Consonant,
            b'A'..=b'Z' => Class::Capital,
            b'0'..=b'9' => Class::Digit,
            b' ' | b'\t' => Class::Space,
            b'\r' | b'\n' => Class::Newline,
            _ => Class::Punctuation,
        };
        unit += 1;
    }
    classes
};

fn script_cost(code_point: u32) -> u32 {
    match code_point {
        0x4e00..0xa000 => 77,    // Han
        ..0x370 => 70,           // accented Latin
        0x370..0x400 => 31,      // Greek
        0x400..0x530 => 23,      // Cyrillic
        0x530..0x900 => 28,      // Armenian, Hebrew, Arabic
        0x900..0x1100 => 32,     // Indic, Thai, Georgian
        0x1e00..0x2000 => 2,     // Vietnamese, paid for by the letter that follows
        0x2000..0x3000 => 73,    // punctuation and symbols
        0x3000..0x3040 => 96,    // CJK punctuation
        0x3040..0x3100 => 64,    // kana
        0xac00..0xd800 => 53,    // Hangul
        0xff00..0x10000 => 91,   // full-width forms
        0x1f000..0x20000 => 173, // emoji
        // Rare scripts were not fitted. They take nearly a token a byte.
        0x10000.. => 350,
        _ => 250,
    }
}

/// A text of up to `WINDOW * MIN_WINDOWS` characters is read whole, and a longer one sampled.
const WINDOW: usize = 64;
const MIN_WINDOWS: usize = 16;
const MAX_WINDOWS: usize = 64;
/// The table, which has to suit names in code too, puts base64 a tenth lower.
const BASE64_COST: u64 = 70;

pub fn in_text(text: Text) -> u64 {
    with_units!(text, units => sampled_cost(units)).div_ceil(100)
}

fn sampled_cost<U: Copy + Into<u32>>(units: &[U]) -> u64 {
    if units.len() <= WINDOW * MIN_WINDOWS {
        return cost(u32::from(b'\n'), units);
    }
    let windows = (units.len() / 1024).clamp(MIN_WINDOWS, MAX_WINDOWS);
    let stretch = (units.len() - 1) / windows;
    let window_cost = |index: usize| {
        let jitter = scramble(index as u64) % (stretch - WINDOW + 1) as u64;
        let before = index * stretch + jitter as usize;
        match &units[before + 1..][..WINDOW] {
            window if is_base64(window) => BASE64_COST * WINDOW as u64,
            window => cost(units[before].into(), window),
        }
    };
    (0..windows).map(window_cost).sum::<u64>() * units.len() as u64 / (windows * WINDOW) as u64
}

/// Capitals, small letters and digits with nothing between them, and more capitals than a path has.
fn is_base64<U: Copy + Into<u32>>(window: &[U]) -> bool {
    let capitals = window.iter().try_fold(0, |capitals, &unit| {
        match u8::try_from(unit.into()).ok()? {
            b'A'..=b'Z' => Some(capitals + 1),
            b'a'..=b'z' | b'0'..=b'9' | b'+' | b'/' | b'-' | b'_' | b'\r' | b'\n' => Some(capitals),
            _ => None,
        }
    });
    capitals.is_some_and(|count| (WINDOW / 5..WINDOW * 4 / 5).contains(&count))
}

fn cost<U: Copy + Into<u32>>(mut before: u32, units: &[U]) -> u64 {
    let class = |unit: u32| *CLASSES.get(unit as usize).unwrap_or(&Class::NotAscii) as usize;
    let (mut total, mut class_before) = (0, class(before));
    for &unit in units {
        let (unit, class) = (unit.into(), class(unit.into()));
        let row = std::hint::select_unpredictable(unit == before, REPEAT, class_before);
        total += match COSTS[row].get(class) {
            Some(&cost) => u32::from(cost),
            None => script_cost(unit),
        };
        (before, class_before) = (unit, class);
    }
    u64::from(total)
}

/// Digits go in threes.
pub fn in_int(int: i64) -> u64 {
    u64::from(int.unsigned_abs().checked_ilog10().unwrap_or(0) / 3 + 1)
}

/// Base64 takes about nine tokens for every ten bytes that it encodes.
pub fn in_base64(bytes: usize) -> u64 {
    (bytes as u64 * 9).div_ceil(10)
}
