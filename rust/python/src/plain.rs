//! `plain`: a request made of exact builtins, sharing all that already was.

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList};

use crate::gil::GilTimer;
use crate::walk::{Container, Leaf, Visitor, walk};

/// `value` made of dicts, lists, strings, bytes and scalars alone.
#[pyfunction]
#[pyo3(signature = (value, /))]
pub fn plain<'py>(value: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    let mut copier = Copier::default();
    walk(&GilTimer::new(value.py()), "request", value, &mut copier)?;
    Ok(copier.finished.swap_remove(0))
}

#[derive(Default)]
struct Copier<'py> {
    /// The plain keys and items of the open containers, in order.
    finished: Vec<Bound<'py, PyAny>>,
    /// One past the last of `finished` that differs from the caller's.
    changed_until: usize,
}

impl<'py> Copier<'py> {
    #[inline(always)]
    fn push(&mut self, object: Bound<'py, PyAny>, changed: bool) {
        self.finished.push(object);
        if changed {
            self.changed_until = self.finished.len();
        }
    }
}

impl<'py> Visitor<'py> for Copier<'py> {
    #[inline(always)]
    fn key(&mut self, key: Leaf<'_, 'py>) -> PyResult<()> {
        self.value(key)
    }

    #[inline(always)]
    fn value(&mut self, value: Leaf<'_, 'py>) -> PyResult<()> {
        self.push(value.object.clone(), value.converted);
        Ok(())
    }

    fn close(&mut self, container: &Container<'py>, _: &[Container<'py>]) -> PyResult<()> {
        let py = container.object.py();
        let start = self.finished.len() - container.len * if container.is_dict { 2 } else { 1 };
        let children = &self.finished[start..];
        let changed = self.changed_until > start;
        let object = if !changed {
            container.object.clone()
        } else if container.is_dict {
            let dict = PyDict::new(py);
            for entry in children.chunks_exact(2) {
                dict.set_item(&entry[0], &entry[1])?;
            }
            dict.into_any()
        } else {
            PyList::new(py, children)?.into_any()
        };
        self.finished.truncate(start);
        self.push(object, changed || container.source.is_some());
        Ok(())
    }
}
