//! Token estimates without a vocabulary.

use crate::text::{Text, with_units};

pub fn in_text(text: Text) -> u64 {
    let cost = |unit: u32| if unit < 0x80 { 25 } else { 75 };
    with_units!(text, units => units.iter().map(|&unit| cost(Into::<u32>::into(unit))).sum::<u64>())
        .div_ceil(100)
}

/// Digits go in threes.
pub fn in_int(int: i64) -> u64 {
    u64::from(int.unsigned_abs().checked_ilog10().unwrap_or(0) / 3 + 1)
}

/// Base64 takes about nine tokens for every ten bytes that it encodes.
pub fn in_base64(bytes: usize) -> u64 {
    (bytes as u64 * 9).div_ceil(10)
}
