//! The part of bytebudget that touches every byte or node. Policy lives in Python.

mod canonical;
mod cpython;
mod dialect;
mod escapes;
mod image;
mod layout;
mod memory;
mod node;
mod plain;
mod sample;
mod size;
mod survey;
mod text;
mod tokens;
mod turn;
mod walk;

use pyo3::prelude::*;

#[pymodule(gil_used = true)]
fn _core(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(size::measure, module)?)?;
    module.add_function(wrap_pyfunction!(size::estimate, module)?)?;
    module.add_function(wrap_pyfunction!(plain::plain, module)?)?;
    module.add_function(wrap_pyfunction!(survey::digest, module)?)?;
    module.add_function(wrap_pyfunction!(survey::chain, module)?)?;
    module.add_function(wrap_pyfunction!(survey::count_tokens, module)?)?;
    module.add_function(wrap_pyfunction!(survey::survey, module)?)?;
    module.add_function(wrap_pyfunction!(memory::sweep, module)?)?;
    module.add_class::<layout::Layout>()?;
    module.add_class::<survey::Survey>()?;
    image::register(module)?;
    memory::sweep_when_idle(module)?;
    Ok(())
}
