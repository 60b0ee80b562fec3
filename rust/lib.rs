//! The part of bytebudget that touches every byte or node. Policy lives in Python.

use pyo3::prelude::*;

#[pymodule(gil_used = true)]
fn _core(_module: &Bound<'_, PyModule>) -> PyResult<()> {
    Ok(())
}
