//! The four things that PyO3 has no safe form of. All of the crate's `unsafe` is here.
//!
//! The module is built with `gil_used = true`, so a `Bound` proves that no other thread is running
//! Python code.
#![allow(unsafe_code)]

use std::mem::MaybeUninit;

use bytebudget_core::scan::on_two_threads;
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::string::PyStringData;
use pyo3::types::{PyBytes, PyDict, PyString};

use bytebudget_core::text::Text;

use crate::gil::GilTimer;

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

/// `runs` joined. `PyBytes::new_with` would first clear all of it, with the GIL held.
pub fn joined<'py>(timer: &GilTimer<'py>, runs: &[&[u8]]) -> PyResult<Bound<'py, PyBytes>> {
    const COPIED_IN_A_MOMENT: usize = 1 << 20;
    let len: usize = runs.iter().map(|run| run.len()).sum();
    // SAFETY: a null source gives new bytes with `len` unset ones, which nothing else can reach
    // until they are returned. The loop below sets all of them.
    let (bytes, mut rest) = unsafe {
        let new = ffi::PyBytes_FromStringAndSize(std::ptr::null(), len.try_into()?);
        let bytes = Bound::from_owned_ptr_or_err(timer.py, new)?.cast_into_unchecked();
        let start = ffi::PyBytes_AsString(new).cast::<MaybeUninit<u8>>();
        (bytes, std::slice::from_raw_parts_mut(start, len))
    };
    let mut copies = Vec::new();
    for piece in runs
        .iter()
        .flat_map(|run| run.chunks(COPIED_IN_A_MOMENT / 4))
    {
        let place;
        (place, rest) = rest.split_at_mut(piece.len());
        copies.push((place, piece));
    }
    let copy = |(place, piece): &mut (&mut [MaybeUninit<u8>], &[u8])| {
        // SAFETY: the two have the same length, and one is borrowed mutably, so they are apart.
        unsafe {
            std::ptr::copy_nonoverlapping(piece.as_ptr(), place.as_mut_ptr().cast(), piece.len())
        }
    };
    if len < COPIED_IN_A_MOMENT {
        copies.iter_mut().for_each(copy);
    } else {
        timer.run(true, || on_two_threads(&mut copies, copy));
    }
    Ok(bytes)
}
