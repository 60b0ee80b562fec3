//! How many bytes a string takes inside JSON quotes.
//!
//! `scalar` is the definition. `kernel` computes the same for any unit width on any vector width.

use std::iter::Sum;
use std::ops::Add;

use fearless_simd::{Level, Simd, dispatch, prelude::*};

use crate::text::{Text, with_units};

/// A size in bytes under each setting of `ensure_ascii`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Encoded {
    pub utf8: u64,
    pub ascii: u64,
}

impl Encoded {
    pub fn pick(self, ensure_ascii: bool) -> u64 {
        if ensure_ascii { self.ascii } else { self.utf8 }
    }
}

impl Add for Encoded {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            utf8: self.utf8 + other.utf8,
            ascii: self.ascii + other.ascii,
        }
    }
}

impl Sum for Encoded {
    fn sum<I: Iterator<Item = Self>>(sizes: I) -> Self {
        sizes.fold(Self::default(), Add::add)
    }
}

const fn scalar(code_point: u32) -> Encoded {
    let (utf8, ascii) = match code_point {
        0x08..=0x0a | 0x0c | 0x0d | 0x22 | 0x5c => (2, 2),
        0..0x20 | 0xd800..0xe000 => (6, 6),
        0..0x7f => (1, 1),
        0x7f => (1, 6),
        0x80..0x800 => (2, 6),
        0x800..0x10000 => (3, 6),
        _ => (4, 12),
    };
    Encoded { utf8, ascii }
}

/// `scalar` for Latin-1, with both sizes in one word so that one addition sums them.
const LATIN1: [u16; 256] = {
    let mut table = [0; 256];
    let mut unit = 0;
    while unit < 256 {
        let size = scalar(unit as u32);
        table[unit] = (size.ascii << 8 | size.utf8) as u16;
        unit += 1;
    }
    table
};

#[inline(always)]
pub fn encoded(text: Text) -> Encoded {
    match text {
        // Most strings are keys, roles and types, too short to fill the smallest vector.
        Text::Ucs1(units) if units.len() < 16 => {
            let both: u16 = units.iter().map(|&unit| LATIN1[usize::from(unit)]).sum();
            Encoded {
                utf8: u64::from(both & 0xff),
                ascii: u64::from(both >> 8),
            }
        }
        _ => encoded_at(Level::new(), text),
    }
}

fn encoded_at(level: Level, text: Text) -> Encoded {
    dispatch!(level, simd => with_units!(text, units => widest_that_fits(simd, units)))
}

trait Unit: SimdIntElement + Into<u32> + TryFrom<u32> {
    type Narrow<S: Simd>: SimdInt<S, Element = Self>;
}

impl Unit for u8 {
    type Narrow<S: Simd> = fearless_simd::u8x16<S>;
}

impl Unit for u16 {
    type Narrow<S: Simd> = fearless_simd::u16x8<S>;
}

impl Unit for u32 {
    type Narrow<S: Simd> = fearless_simd::u32x4<S>;
}

#[inline(always)]
fn widest_that_fits<S: Simd, U: Unit>(simd: S, units: &[U]) -> Encoded {
    if units.len() >= U::Native::<S>::LEN {
        kernel::<S, U, U::Native<S>>(simd, units)
    } else if units.len() >= U::Narrow::<S>::LEN {
        kernel::<S, U, U::Narrow<S>>(simd, units)
    } else {
        units.iter().map(|&unit| scalar(unit.into())).sum()
    }
}

/// `units` must fill at least one vector.
#[inline(always)]
fn kernel<S: Simd, U: Unit, V: SimdInt<S, Element = U>>(simd: S, units: &[U]) -> Encoded {
    // A Latin-1 unit adds 5 at most, so a byte lane holds this many vectors and the tail.
    const VECTORS_A_ROUND: usize = 48;

    // The tail is read as the last full vector, with the lanes that overlap the body blanked.
    let (body, tail) = units.split_at(units.len() - units.len() % V::LEN);
    let last = V::from_slice(simd, &units[units.len() - V::LEN..]);
    let overlap = V::Mask::from_bitmask(simd, u64::MAX >> (64 - V::LEN + tail.len()));
    let (mut utf8, mut ascii) = extra_bytes(simd, overlap.select(splat(simd, 0x20), last));

    let mut total = Encoded {
        utf8: units.len() as u64,
        ascii: units.len() as u64,
    };
    for round in body.chunks(VECTORS_A_ROUND * V::LEN) {
        for vector in round.chunks_exact(V::LEN) {
            let extra = extra_bytes(simd, V::from_slice(simd, vector));
            (utf8, ascii) = (utf8 + extra.0, ascii + extra.1);
        }
        total.utf8 += sum_lanes(utf8);
        total.ascii += sum_lanes(ascii);
        (utf8, ascii) = (splat(simd, 0), splat(simd, 0));
    }
    total
}

/// What each unit takes beyond one byte, as UTF-8 and as ASCII.
#[inline(always)]
fn extra_bytes<S: Simd, U: Unit, V: SimdInt<S, Element = U>>(simd: S, units: V) -> (V, V) {
    macro_rules! all {
        ($value:expr) => {
            splat::<S, U, V>(simd, $value)
        };
    }
    let named_control = (units - all!(0x08)).simd_lt(all!(6)) & units.simd_ne(all!(0x0b));
    let two_bytes = named_control | units.simd_eq(all!(0x22)) | units.simd_eq(all!(0x5c));
    let escapes = two_bytes.select(all!(1), units.simd_lt(all!(0x20)).select(all!(5), all!(0)));

    let mut utf8 = units.simd_ge(all!(0x80)).select(all!(1), escapes);
    let mut ascii = units.simd_ge(all!(0x7f)).select(all!(5), escapes);
    if U::BITS >= 16 {
        let surrogate = (units - all!(0xd800)).simd_lt(all!(0x800));
        utf8 = surrogate.select(all!(5), units.simd_ge(all!(0x800)).select(all!(2), utf8));
    }
    if U::BITS == 32 {
        let astral = units.simd_ge(all!(0x10000));
        utf8 = astral.select(all!(3), utf8);
        ascii = astral.select(all!(11), ascii);
    }
    (utf8, ascii)
}

#[inline(always)]
fn splat<S: Simd, U: Unit, V: SimdInt<S, Element = U>>(simd: S, value: u32) -> V {
    let Ok(unit) = U::try_from(value) else {
        unreachable!("each constant fits the widths that use it")
    };
    V::splat(simd, unit)
}

#[inline(always)]
fn sum_lanes<S: Simd, U: Unit, V: SimdInt<S, Element = U>>(vector: V) -> u64 {
    let lanes = vector.as_slice().iter();
    u64::from(lanes.map(|&lane| lane.into()).sum::<u32>())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Both sides of every boundary in `scalar`.
    const EDGES: [u32; 29] = [
        0, 7, 8, 9, 10, 11, 12, 13, 14, 0x1f, 0x20, 0x22, 0x5c, 0x7e, 0x7f, 0x80, 0xff, 0x100,
        0x122, 0x7ff, 0x800, 0xd7ff, 0xd800, 0xdfff, 0xe000, 0xffff, 0x10000, 0x1d800, 0x10ffff,
    ];

    fn levels() -> Vec<Level> {
        let best = Level::new();
        #[allow(unused_mut)]
        let mut levels = vec![best, Level::baseline()];
        #[cfg(target_arch = "x86_64")]
        {
            levels.extend(best.as_avx2().map(Level::Avx2));
            levels.extend(best.as_sse4_2().map(Level::Sse4_2));
        }
        levels
    }

    /// Checks every width that can hold `code_points`, on every instruction set this CPU has.
    fn check(code_points: &[u32]) {
        fn narrow<U: TryFrom<u32>>(code_points: &[u32]) -> Option<Vec<U>> {
            code_points.iter().map(|&c| c.try_into().ok()).collect()
        }
        let expected: Encoded = code_points.iter().map(|&c| scalar(c)).sum();
        let (ucs1, ucs2) = (narrow(code_points), narrow(code_points));
        let texts = [
            ucs1.as_deref().map(Text::Ucs1),
            ucs2.as_deref().map(Text::Ucs2),
            Some(Text::Ucs4(code_points)),
        ];
        for text in texts.into_iter().flatten() {
            assert_eq!(encoded(text), expected, "{text:?}");
            for level in levels() {
                assert_eq!(encoded_at(level, text), expected, "{level:?} {text:?}");
            }
        }
    }

    #[test]
    fn each_edge_at_each_offset() {
        check(&[]);
        for len in [1, 3, 4, 7, 8, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 130] {
            for offset in 0..len {
                for edge in EDGES {
                    let mut code_points = vec![u32::from(b'a'); len];
                    code_points[offset] = edge;
                    check(&code_points);
                }
            }
        }
    }

    #[test]
    fn lanes_do_not_overflow() {
        for edge in EDGES {
            check(&[edge; 15]);
            check(&vec![edge; 10_047]);
        }
    }

    #[test]
    fn every_code_point() {
        for end in [0x100, 0x10000, 0x110000] {
            check(&(0..end).collect::<Vec<_>>());
        }
    }
}
