//! What a Python object is in JSON. Every walk goes through this one dispatch.

use std::fmt::Write;

use bytebudget_core::text::Text;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{
    IntoPyDict, PyBool, PyByteArray, PyBytes, PyDate, PyDict, PyFloat, PyInt, PyIterator, PyList,
    PyMapping, PyMemoryView, PySequence, PyString, PyTuple,
};

use bytebudget_core::MAX_VALUES;
use bytebudget_core::dialect::Scalar;

use crate::cpython;
use crate::raw::Blob;
use crate::walk::Problem;

/// `None` unless the object's type is exactly one of the builtins, or `Blob`.
///
/// A float, or an int past 64 bits, is written to `buffer`.
#[inline(always)]
pub fn scalar<'a>(
    object: &'a Bound<'_, PyAny>,
    buffer: &'a mut String,
) -> PyResult<Option<Scalar<'a>>> {
    Ok(Some(if let Ok(string) = object.cast_exact() {
        Scalar::Str(cpython::text(string)?)
    } else if object.is_none() {
        Scalar::Null
    } else if object.is_exact_instance_of::<PyInt>() {
        match object.extract() {
            Ok(int) => Scalar::Int(int),
            Err(_) => number(object, buffer)?,
        }
    } else if let Ok(flag) = object.cast_exact::<PyBool>() {
        Scalar::Bool(flag.is_true())
    } else if object.is_exact_instance_of::<PyFloat>() {
        number(object, buffer)?
    } else if let Ok(bytes) = object.cast_exact::<PyBytes>() {
        Scalar::Bytes(bytes.as_bytes().len())
    } else if let Ok(blob) = object.cast_exact::<Blob>() {
        Scalar::Str(Text::Ucs1(blob.get().ascii(object.py())))
    } else {
        return Ok(None);
    }))
}

/// The other types that can be large, read without the copy that `to_builtin` would make.
#[cold]
pub fn in_place<'a>(object: &'a Bound<'_, PyAny>) -> PyResult<Option<Scalar<'a>>> {
    Ok(if let Ok(string) = object.cast() {
        Some(Scalar::Str(cpython::text(string)?))
    } else if is_bytes_like(object) {
        let bytes = PyMemoryView::from(object)?.getattr("nbytes")?;
        Some(Scalar::Bytes(bytes.extract()?))
    } else {
        None
    })
}

/// As `json.dumps` writes it.
fn number<'a>(number: &Bound<'_, PyAny>, buffer: &'a mut String) -> PyResult<Scalar<'a>> {
    buffer.clear();
    match number.cast::<PyFloat>().map(|float| float.value()) {
        // Without an exponent, Rust writes a float as Python does, in less time.
        Ok(float) if (1e-4..1e16).contains(&float.abs()) => drop(write!(buffer, "{float:?}")),
        Ok(f64::INFINITY) => buffer.push_str("Infinity"),
        Ok(f64::NEG_INFINITY) => buffer.push_str("-Infinity"),
        Ok(float) if float.is_nan() => buffer.push_str("NaN"),
        _ => buffer.push_str(number.repr()?.to_str()?),
    }
    Ok(Scalar::Number(buffer))
}

fn is_bytes_like(object: &Bound<'_, PyAny>) -> bool {
    object.is_instance_of::<PyBytes>()
        || object.is_instance_of::<PyByteArray>()
        || object.is_instance_of::<PyMemoryView>()
}

/// The exact str, int or float inside a subclass. Like `json.dumps`, this ignores any overrides.
#[cold]
pub fn to_builtin_scalar<'py>(object: &Bound<'py, PyAny>) -> PyResult<Option<Bound<'py, PyAny>>> {
    let py = object.py();
    let (builtin, method) = if object.is_instance_of::<PyString>() {
        (py.get_type::<PyString>(), "__str__")
    } else if object.is_instance_of::<PyInt>() {
        (py.get_type::<PyInt>(), "__int__")
    } else if object.is_instance_of::<PyFloat>() {
        (py.get_type::<PyFloat>(), "__float__")
    } else {
        return Ok(None);
    };
    builtin.call_method1(method, (object,)).map(Some)
}

/// One step towards plain data, as `json.dumps` or else the OpenAI and Anthropic SDKs would take.
#[cold]
pub fn to_builtin<'py>(object: &Bound<'py, PyAny>) -> Result<Bound<'py, PyAny>, Problem> {
    let py = object.py();
    if let Some(scalar) = to_builtin_scalar(object)? {
        Ok(scalar)
    } else if object.is_instance_of::<PyTuple>() || object.is_instance_of::<PyList>() {
        to_list(object)
    } else if object.is_instance_of::<PyDict>() {
        to_dict(object)
    } else if is_bytes_like(object) {
        Ok(PyMemoryView::from(object)?.call_method0("tobytes")?)
    } else if object.get_type().hasattr(intern!(py, "model_dump"))? {
        Ok(dump_model(object)?)
    } else if object.is_instance_of::<PyDate>() {
        Ok(object.call_method0("isoformat")?)
    } else if object.is_instance_of::<PyIterator>() {
        Err(Problem::Iterator)
    } else if object.is_instance_of::<PyMapping>() {
        to_dict(object)
    } else if object.is_instance_of::<PySequence>() {
        to_list(object)
    } else {
        Err(Problem::Type(object.get_type().name()?.to_string()))
    }
}

fn dump_model<'py>(model: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    let py = model.py();
    let options = [("exclude_unset", true), ("by_alias", true)].into_py_dict(py)?;
    options.set_item("mode", "json")?;
    options.set_item("exclude", model.getattr_opt("__api_exclude__")?)?;
    model.call_method("model_dump", (), Some(&options))
}

fn to_list<'py>(sequence: &Bound<'py, PyAny>) -> Result<Bound<'py, PyAny>, Problem> {
    let list = PyList::empty(sequence.py());
    for_each_item(sequence, sequence, |item| list.append(item))?;
    Ok(list.into_any())
}

fn to_dict<'py>(mapping: &Bound<'py, PyAny>) -> Result<Bound<'py, PyAny>, Problem> {
    let dict = PyDict::new(mapping.py());
    for_each_item(mapping, &mapping.call_method0("items")?, |item| {
        let (key, value): (Bound<PyAny>, Bound<PyAny>) = item.extract()?;
        dict.set_item(key, value)
    })?;
    Ok(dict.into_any())
}

/// Refuses a container too long to copy, such as a huge `range`, or one that never ends.
fn for_each_item<'py>(
    container: &Bound<'py, PyAny>,
    items: &Bound<'py, PyAny>,
    mut take: impl FnMut(Bound<'py, PyAny>) -> PyResult<()>,
) -> Result<(), Problem> {
    if container.len()? > MAX_VALUES {
        return Err(Problem::TooManyValues);
    }
    for (count, item) in items.try_iter()?.enumerate() {
        if count == MAX_VALUES {
            return Err(Problem::TooManyValues);
        }
        take(item?)?;
    }
    Ok(())
}
