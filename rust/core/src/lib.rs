//! What touches every byte or node of a request. Nothing here knows of Python.

pub mod dialect;
pub mod digest;
pub mod escapes;
pub mod header;
pub mod index;
pub mod json;
pub mod sample;
pub mod scan;
pub mod schema;
pub mod source;
pub mod text;
pub mod tokens;

/// The limits on one request, whether it comes as objects or as JSON.
pub const MAX_DEPTH: usize = 1_000;
pub const MAX_VALUES: usize = 10_000_000;
