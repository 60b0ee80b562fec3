//! Decoding, scaling and encoding pictures. Nothing here knows of Python.

pub mod png;
mod raster;
mod scale;
mod scanlines;

pub use raster::{Raster, Result, Size};
pub use scale::scale;
