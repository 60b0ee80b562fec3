//! Pictures. This file only converts arguments and errors; the others know nothing of Python.

mod header;
mod raster;
mod source;

use pyo3::exceptions::PyValueError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyString};

use raster::Size;

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<Header>()?;
    module.add_function(wrap_pyfunction!(read_header, module)?)?;
    module.add_function(wrap_pyfunction!(payload_start, module)?)?;
    module.add_function(wrap_pyfunction!(from_base64, module)?)?;
    module.add_function(wrap_pyfunction!(read_png, module)?)?;
    module.add_function(wrap_pyfunction!(write_png, module)?)?;
    module.add_function(wrap_pyfunction!(resize, module)?)?;
    module.add_function(wrap_pyfunction!(to_base64, module)?)
}

/// Lends out a string's bytes. Only ASCII can be lent without leaving a copy in the string.
fn with_text<T>(text: &Bound<'_, PyString>, read: impl FnOnce(&[u8]) -> T) -> PyResult<T> {
    let py = text.py();
    if text.call_method0(intern!(py, "isascii"))?.is_truthy()? {
        return Ok(read(text.to_str()?.as_bytes()));
    }
    let one_byte_each = text.call_method1("encode", ("ascii", "replace"))?;
    Ok(read(one_byte_each.cast::<PyBytes>()?.as_bytes()))
}

fn payload(text: &[u8]) -> &[u8] {
    &text[source::payload_start(text)..]
}

#[pyclass(frozen, get_all, module = "bytebudget._core")]
struct Header {
    format: &'static str,
    width: u32,
    height: u32,
    animated: bool,
    complete: bool,
    bytes: usize,
}

#[pymethods]
impl Header {
    #[getter]
    fn media_type(&self) -> String {
        ["image/", self.format].concat()
    }

    fn __repr__(&self) -> String {
        format!("<Header {} {}x{}>", self.format, self.width, self.height)
    }
}

#[pyfunction]
#[pyo3(signature = (data, /))]
fn read_header(data: &Bound<'_, PyAny>) -> PyResult<Option<Header>> {
    let found = match data.cast::<PyString>() {
        Ok(text) => with_text(text, |text| header::from_base64(payload(text)))?,
        Err(_) => header::from_bytes(data.cast::<PyBytes>()?.as_bytes()),
    };
    Ok(found.map(|found| Header {
        format: found.format,
        width: found.width,
        height: found.height,
        animated: found.animated,
        complete: found.complete,
        bytes: found.bytes,
    }))
}

#[pyfunction]
#[pyo3(signature = (text, /))]
fn payload_start(text: &Bound<'_, PyString>) -> PyResult<usize> {
    with_text(text, source::payload_start)
}

#[pyfunction]
#[pyo3(signature = (text, /))]
fn from_base64<'py>(text: &Bound<'py, PyString>) -> PyResult<Bound<'py, PyBytes>> {
    let py = text.py();
    let bytes = with_text(text, |text| py.detach(|| source::decode(payload(text))))?;
    let bytes = bytes.ok_or_else(|| PyValueError::new_err("the data is not base64"))?;
    Ok(PyBytes::new(py, &bytes))
}

#[pyfunction]
#[pyo3(signature = (data, /))]
fn to_base64(data: &[u8]) -> String {
    source::encode(data)
}

/// Runs `work` without the GIL.
fn detached<T: Send>(
    py: Python<'_>,
    work: impl Send + FnOnce() -> raster::Result<T>,
) -> PyResult<T> {
    py.detach(work)
        .map_err(|error| PyValueError::new_err(error.to_string()))
}

type PixelsProfileExif = (Vec<u8>, Option<Vec<u8>>, Option<Vec<u8>>);

#[pyfunction]
#[pyo3(signature = (file, size, /))]
fn read_png(py: Python<'_>, file: &[u8], size: Size) -> PyResult<Option<PixelsProfileExif>> {
    let png = detached(py, || raster::read_png(file, size))?;
    Ok(png.map(|png| (png.pixels, png.profile, png.exif)))
}

#[pyfunction]
#[pyo3(signature = (pixels, size, filtered, /))]
fn write_png(py: Python<'_>, pixels: &[u8], size: Size, filtered: bool) -> PyResult<Vec<u8>> {
    detached(py, || raster::write_png(pixels, size, filtered))
}

#[pyfunction]
#[pyo3(signature = (pixels, size, to, /))]
fn resize(py: Python<'_>, pixels: &[u8], size: Size, to: Size) -> PyResult<Vec<u8>> {
    detached(py, || raster::resize(pixels, size, to))
}
