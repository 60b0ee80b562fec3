//! The binding: the walk over Python objects, the cache of long strings, and all `unsafe` code.

mod cache;
mod cpython;
mod gil;
mod image;
mod index;
mod node;
mod plain;
mod raw;
mod size;
mod walk;

use pyo3::prelude::*;

#[pymodule(gil_used = true)]
fn _core(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(size::measure, module)?)?;
    module.add_function(wrap_pyfunction!(size::estimate, module)?)?;
    module.add_function(wrap_pyfunction!(plain::plain, module)?)?;
    module.add_function(wrap_pyfunction!(index::digest, module)?)?;
    module.add_function(wrap_pyfunction!(index::chain, module)?)?;
    module.add_function(wrap_pyfunction!(index::count_tokens, module)?)?;
    module.add_function(wrap_pyfunction!(index::index, module)?)?;
    module.add_function(wrap_pyfunction!(cache::sweep, module)?)?;
    module.add_class::<index::Schema>()?;
    module.add_class::<index::Items>()?;
    module.add_function(wrap_pyfunction!(raw::read_json, module)?)?;
    module.add_function(wrap_pyfunction!(raw::splice, module)?)?;
    module.add_class::<raw::Blob>()?;
    image::register(module)?;
    cache::sweep_when_idle(module)?;
    Ok(())
}
