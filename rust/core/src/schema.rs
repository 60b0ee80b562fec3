//! What a wire format's words mean to the index.

use crate::text::Text;

/// What one word means as a key, and as the value of "type".
#[derive(Clone, Copy, Default)]
pub struct Meaning(u16);

impl Meaning {
    pub const NEST: Self = Self(1);
    pub const MEDIA_KEY: Self = Self(1 << 1);
    pub const MARKER_KEY: Self = Self(1 << 2);
    pub const OPAQUE_KEY: Self = Self(1 << 3);
    pub const TYPE_KEY: Self = Self(1 << 4);
    pub const TEXT_KEY: Self = Self(1 << 5);
    pub const MEDIA_TYPE: Self = Self(1 << 6);
    pub const TEXT_TYPE: Self = Self(1 << 7);
    pub const DATA_KEY: Self = Self(1 << 8);
    pub const LITERAL_KEY: Self = Self(1 << 9);
    /// The keys under which a file's content makes no part media.
    pub const HIDES_FILES: Self =
        Self(Self::NEST.0 | Self::OPAQUE_KEY.0 | Self::TEXT_KEY.0 | Self::LITERAL_KEY.0);

    pub fn is(self, meaning: Self) -> bool {
        self.0 & meaning.0 != 0
    }
}

struct Word {
    width: u8,
    raw: Box<[u8]>,
    meaning: Meaning,
}

/// What a wire format's keys mean to the index.
pub struct Schema {
    /// By length, so that a look-up compares one or two words.
    words: [Vec<Word>; 16],
}

impl Default for Schema {
    fn default() -> Self {
        let words = Default::default();
        let mut schema = Self { words };
        schema.define(Text::Ucs1(b"type"), Meaning::TYPE_KEY);
        schema.define(Text::Ucs1(b"text"), Meaning::TEXT_KEY);
        schema.define(Text::Ucs1(b"data"), Meaning::DATA_KEY);
        schema.define(Text::Ucs1(b"bytes"), Meaning::DATA_KEY);
        schema
    }
}

impl Schema {
    pub fn define(&mut self, word: Text, meaning: Meaning) {
        let (width, raw) = (word.width(), word.raw().into());
        // The newest entry for a word is found first, and has all its meanings.
        let meaning = Meaning(self.meaning(word).0 | meaning.0);
        self.words[word.len() % self.words.len()].insert(
            0,
            Word {
                width,
                raw,
                meaning,
            },
        );
    }

    #[inline(always)]
    pub fn meaning(&self, text: Text) -> Meaning {
        let mut words = self.words[text.len() % self.words.len()].iter();
        let found = words.find(|word| word.width == text.width() && word.raw.iter().eq(text.raw()));
        found.map_or(Meaning::default(), |word| word.meaning)
    }
}
