//! The encoded size of many strings, from small windows spread evenly over all of them.
//!
//! The strings are laid end to end and cut into equal stretches, and a round reads one window from
//! each. Where in its stretch is fixed by a hash: a regular stride could fall in step with a
//! history's repeating messages. Even text needs one round; clustered escapes get more.

use std::hint::black_box;

use crate::escapes::encoded;
use crate::text::Text;

const WINDOW: usize = 64;
const WINDOWS_A_ROUND: u64 = 1024;
const MAX_ROUNDS: u64 = 16;
/// Up to this many characters, reading them all costs about as much as a round.
pub const WORTH_SAMPLING: u64 = 512 * 1024;

/// Rounds go on until the standard error is this share of the size.
const PRECISION: f64 = 0.005;
const MARGIN: f64 = 0.02;

pub fn estimate(texts: &[Text], ensure_ascii: bool) -> u64 {
    let characters: u64 = texts.iter().map(|text| text.len() as u64).sum();
    let mut rates = Rates::default();
    for round in 0..MAX_ROUNDS {
        let windows = windows(texts, characters, round);
        // Each window is a cache miss. Touching them in one tight loop overlaps the waits.
        black_box(windows.iter().fold(0, |seen, window| {
            let raw = window.raw();
            seen ^ raw[0] ^ raw[raw.len() - 1]
        }));
        for window in windows {
            rates.add(window, ensure_ascii);
        }
        if rates.standard_error() <= PRECISION * rates.mean() {
            break;
        }
    }
    (characters as f64 * rates.leaning_high()).ceil() as u64
}

fn windows<'a>(texts: &[Text<'a>], characters: u64, round: u64) -> Vec<Text<'a>> {
    let mut windows = Vec::with_capacity(WINDOWS_A_ROUND as usize);
    let (mut index, mut start) = (0, 0);
    for stretch in 0..WINDOWS_A_ROUND {
        let jitter = scramble(round * WINDOWS_A_ROUND + stretch) % characters;
        let position = (stretch * characters + jitter) / WINDOWS_A_ROUND;
        while position >= start + texts[index].len() as u64 {
            start += texts[index].len() as u64;
            index += 1;
        }
        // On a grid, so that the ends of a string are as likely to be read as its middle.
        let offset = (position - start) as usize / WINDOW * WINDOW;
        windows.push(texts[index].window(offset, WINDOW));
    }
    windows
}

/// A fixed hash that scatters consecutive numbers.
pub fn scramble(number: u64) -> u64 {
    (0..2).fold(number + 1, |bits, _| {
        let product = bits.wrapping_mul(0x9e37_79b9_7f4a_7c15);
        product ^ (product >> 32)
    })
}

/// Bytes a character, summed over the windows read.
#[derive(Default)]
struct Rates {
    count: f64,
    sum: f64,
    sum_of_squares: f64,
    /// The part of `sum` from windows that may be base64, which needs no margin.
    base64: f64,
}

impl Rates {
    fn add(&mut self, window: Text, ensure_ascii: bool) {
        let bytes = encoded(window).pick(ensure_ascii);
        let rate = bytes as f64 / window.len() as f64;
        self.count += 1.0;
        self.sum += rate;
        self.sum_of_squares += rate * rate;
        let has_space = || (window.raw().iter()).fold(false, |seen, &unit| seen | (unit == b' '));
        if bytes == window.raw().len() as u64 && window.width() == 1 && !has_space() {
            self.base64 += rate;
        }
    }

    fn mean(&self) -> f64 {
        self.sum / self.count
    }

    fn standard_error(&self) -> f64 {
        let variance = self.sum_of_squares / self.count - self.mean() * self.mean();
        (variance.max(0.0) / self.count).sqrt()
    }

    fn leaning_high(&self) -> f64 {
        let margin = MARGIN * (self.sum - self.base64) / self.count;
        self.mean() + margin.max(3.0 * self.standard_error())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ratio(units: &[u8], copies: usize) -> f64 {
        let text = Text::Ucs1(units);
        estimate(&vec![text; copies], false) as f64 / (encoded(text).utf8 * copies as u64) as f64
    }

    #[test]
    fn base64_costs_its_length() {
        assert_eq!(ratio(&b"iVBORw0KGgo+/".repeat(10_000), 10), 1.0);
    }

    #[test]
    fn a_period_equal_to_the_stride_does_not_hide_escapes() {
        for start in (0..3800).step_by(190) {
            let mut units = b"word ".repeat(800);
            units[start..start + 200].fill(0);
            let ratio = ratio(&units, WINDOWS_A_ROUND as usize);
            assert!((0.99..1.05).contains(&ratio), "{start}: {ratio}");
        }
    }
}
