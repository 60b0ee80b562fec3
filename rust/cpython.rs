//! The three things that PyO3 has no safe form of. All of the crate's `unsafe` is here.
//!
//! The module is built with `gil_used = true`, so a `Bound` proves that no other thread is running
//! Python code.
#![allow(unsafe_code)]

use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::string::PyStringData;
use pyo3::types::{PyDict, PyString};

use crate::text::Text;

/// A string's own storage. Unlike `to_str`, this leaves no UTF-8 copy cached in the string.
#[inline(always)]
pub fn text<'a>(string: &'a Bound<'_, PyString>) -> PyResult<Text<'a>> {
    // SAFETY: `data` decodes a C bitfield, whose layout the tests check for every width. CPython
    // changes a string in place only for its sole owner, so the slice lasts as long as `string`,
    // with or without the GIL.
    Ok(match unsafe { string.data() }? {
        PyStringData::Ucs1(units) => Text::Ucs1(units),
        PyStringData::Ucs2(units) => Text::Ucs2(units),
        PyStringData::Ucs4(units) => Text::Ucs4(units),
    })
}

/// The entry at or after `position`. PyO3's iterator would panic if the dict changed meanwhile.
#[inline(always)]
pub fn next_entry<'py>(
    dict: &Bound<'py, PyDict>,
    position: &mut isize,
) -> Option<(Bound<'py, PyAny>, Bound<'py, PyAny>)> {
    let (mut key, mut value) = (std::ptr::null_mut(), std::ptr::null_mut());
    // SAFETY: `PyDict_Next` checks `position` against the dict as it is now, so a change can skip
    // or repeat entries but not read outside them. On success both pointers are live objects, and
    // we take our own references before any other code can run.
    unsafe {
        (ffi::PyDict_Next(dict.as_ptr(), position, &mut key, &mut value) != 0).then(|| {
            let py = dict.py();
            (
                Bound::from_borrowed_ptr(py, key),
                Bound::from_borrowed_ptr(py, value),
            )
        })
    }
}

/// Whether this is the last reference to the object.
pub fn is_sole_owner(object: &Bound<'_, PyAny>) -> bool {
    // SAFETY: `object` keeps the pointer alive.
    unsafe { ffi::Py_REFCNT(object.as_ptr()) == 1 }
}
