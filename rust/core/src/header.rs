//! What can be told about a picture without decoding it.
//!
//! Every walk here moves forward, so its cost is at worst linear in the file.

use imagesize::{Compression, ImageType};

use crate::source::{Source, decode};

#[derive(Debug, PartialEq)]
pub struct Header {
    pub format: &'static str,
    pub width: u32,
    pub height: u32,
    pub animated: bool,
    /// Whether it is a PNG or WebP of a kind that can have an alpha channel.
    pub alpha: bool,
    /// Whether the file ends as its format says it should.
    pub complete: bool,
    pub bytes: usize,
}

pub fn from_bytes(bytes: &[u8]) -> Option<Header> {
    read(Source::Raw(bytes))
}

pub fn from_base64(payload: &[u8]) -> Option<Header> {
    if let Some(source) = Source::base64(payload) {
        let header = read(source);
        if header.is_some() || imagesize::reader_type(source.reader()).is_err() {
            return header;
        }
    }
    // Uneven line breaks, or a known signature with something odd after it.
    from_bytes(&decode(payload)?)
}

fn read(source: Source) -> Option<Header> {
    let mut reader = source.reader();
    let kind = imagesize::reader_type(&mut reader).ok()?;
    let (width, height) = match kind {
        ImageType::Jpeg => jpeg_size(source)?,
        ImageType::Bmp => bmp_size(source)?,
        _ => {
            let size = kind.reader_size(&mut reader).ok()?;
            (size.width.try_into().ok()?, size.height.try_into().ok()?)
        }
    };
    let (format, animated, complete) = match kind {
        ImageType::Png => {
            // A file that went through a text-mode copy keeps just the first four bytes intact.
            (&source.bytes(4)? == b"\r\n\x1a\n\0\0\0\rIHDR").then_some(())?;
            let complete = source.ends_with(b"IEND\xaeB`\x82");
            ("png", png_animated(source).unwrap_or(false), complete)
        }
        ImageType::Jpeg => ("jpeg", false, source.ends_with(b"\xff\xd9")),
        ImageType::Gif => (
            "gif",
            gif_animated(source).unwrap_or(false),
            source.ends_with(b"\0;"),
        ),
        ImageType::Webp => {
            let animated = &source.bytes(12)? == b"VP8X" && source.byte(20)? & 2 != 0;
            let declared = u32::from_le_bytes(source.bytes(4)?) as usize;
            (
                "webp",
                animated,
                declared <= source.size().saturating_sub(8),
            )
        }
        ImageType::Bmp => ("bmp", false, true),
        ImageType::Tiff => ("tiff", false, true),
        ImageType::Ico => ("x-icon", false, true),
        ImageType::Heif(Compression::Av1) => ("avif", false, true),
        ImageType::Heif(Compression::Hevc) => ("heic", false, true),
        ImageType::Heif(_) => ("heif", false, true),
        _ => return None,
    };
    let alpha = match kind {
        ImageType::Png => source.byte(25)? & 4 != 0,
        ImageType::Webp => &source.bytes(12)? != b"VP8 ",
        _ => false,
    };
    (width > 0 && height > 0).then_some(Header {
        format,
        width,
        height,
        animated,
        alpha,
        complete,
        bytes: source.size(),
    })
}

/// Unlike imagesize, and like the decoders, this passes over filler between segments.
fn jpeg_size(source: Source) -> Option<(u32, u32)> {
    let number = |at| source.bytes(at).map(u16::from_be_bytes);
    let mut at = 2;
    loop {
        at += match source.bytes(at)? {
            [0xFF, 0xD9 | 0xDA] => return None,
            [0xFF, 0xC0..=0xC3 | 0xC5..=0xC7 | 0xC9..=0xCB | 0xCD..=0xCF] => {
                return Some((number(at + 7)?.into(), number(at + 5)?.into()));
            }
            [0xFF, 0x00 | 0x01 | 0xD0..=0xD8 | 0xFF] => 1,
            [0xFF, _] => 2 + usize::from(number(at + 2)?),
            // In base64 this may instead mean that a stray space has shifted the offsets.
            _ => matches!(source, Source::Raw(_)).then_some(1)?,
        };
    }
}

/// Unlike imagesize, this knows top-down files and the short header, and refuses text.
fn bmp_size(source: Source) -> Option<(u32, u32)> {
    let short = |at| source.bytes(at).map(|n| u32::from(u16::from_le_bytes(n)));
    let long = |at| {
        source
            .bytes(at)
            .map(|n| i32::from_le_bytes(n).unsigned_abs())
    };
    match long(14)? {
        12 => Some((short(18)?, short(20)?)),
        16..=124 => Some((long(18)?, long(22)?)),
        _ => None,
    }
}

fn png_animated(source: Source) -> Option<bool> {
    let number = |at| source.bytes(at).map(u32::from_be_bytes);
    let mut at = 8;
    loop {
        match &source.bytes(at + 4)? {
            b"acTL" => return Some(number(at + 8)? > 1),
            b"IDAT" => return Some(false),
            _ => at = (at + 12).checked_add(number(at)? as usize)?,
        }
    }
}

/// A GIF has no frame count: the only way to know is to look for a second frame.
fn gif_animated(source: Source) -> Option<bool> {
    let palette = |flags: u8| {
        if flags & 0x80 == 0 {
            0
        } else {
            6 << (flags & 7)
        }
    };
    let mut at = 13 + palette(source.byte(10)?);
    let mut seen_frame = false;
    loop {
        match source.byte(at)? {
            b',' if seen_frame => return Some(true),
            b',' => {
                seen_frame = true;
                at += 11 + palette(source.byte(at + 9)?);
            }
            b'!' => at += 2,
            _ => return Some(false),
        }
        while let length @ 1.. = source.byte(at)? {
            at += 1 + usize::from(length);
        }
        at += 1;
    }
}
