//! What a Python object is in JSON. Every walk goes through this one dispatch.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{
    IntoPyDict, PyBool, PyByteArray, PyBytes, PyDate, PyDict, PyFloat, PyInt, PyIterator, PyList,
    PyMapping, PyMemoryView, PySequence, PyString, PyTuple,
};

use crate::cpython;
use crate::text::Text;
use crate::walk::{MAX_VALUES, Problem};

#[derive(Clone, Copy)]
pub enum Scalar<'a, 'py> {
    Null,
    Bool(bool),
    Int(i64),
    /// A float, or an int past 64 bits. `spell` gives its JSON.
    Number(&'a Bound<'py, PyAny>),
    Str(Text<'a>),
    /// This many bytes, sent as base64.
    Bytes(usize),
}

impl<'a, 'py> Scalar<'a, 'py> {
    /// `None` unless the object's type is exactly one of the builtins.
    #[inline(always)]
    pub fn exact(object: &'a Bound<'py, PyAny>) -> Option<Self> {
        if let Ok(string) = object.cast_exact() {
            cpython::text(string).ok().map(Self::Str)
        } else if object.is_none() {
            Some(Self::Null)
        } else if object.is_exact_instance_of::<PyInt>() {
            Some(object.extract().map_or(Self::Number(object), Self::Int))
        } else if let Ok(flag) = object.cast_exact::<PyBool>() {
            Some(Self::Bool(flag.is_true()))
        } else if object.is_exact_instance_of::<PyFloat>() {
            Some(Self::Number(object))
        } else if let Ok(bytes) = object.cast_exact::<PyBytes>() {
            Some(Self::Bytes(bytes.as_bytes().len()))
        } else {
            None
        }
    }

    /// The characters in a string, or the bytes in bytes.
    #[inline(always)]
    pub fn content_len(self) -> usize {
        match self {
            Self::Str(text) => text.len(),
            Self::Bytes(len) => len,
            _ => 0,
        }
    }

    /// The other types that can be large, read without the copy that `to_builtin` would make.
    #[cold]
    pub fn in_place(object: &'a Bound<'py, PyAny>) -> PyResult<Option<Self>> {
        Ok(if let Ok(string) = object.cast() {
            Some(Self::Str(cpython::text(string)?))
        } else if is_bytes_like(object) {
            let bytes = PyMemoryView::from(object)?.getattr("nbytes")?;
            Some(Self::Bytes(bytes.extract()?))
        } else {
            None
        })
    }
}

/// A `Scalar::Number` as `json.dumps` writes it.
pub fn spell<'py>(number: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyString>> {
    let word = match number.cast::<PyFloat>().map(|float| float.value()) {
        Ok(f64::INFINITY) => "Infinity",
        Ok(f64::NEG_INFINITY) => "-Infinity",
        Ok(float) if float.is_nan() => "NaN",
        _ => return number.repr(),
    };
    Ok(PyString::new(number.py(), word))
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
