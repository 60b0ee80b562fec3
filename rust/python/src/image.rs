//! Pictures: this only converts arguments and errors.

use std::panic::{AssertUnwindSafe, catch_unwind};

use bytebudget_core::{header, source};
use bytebudget_raster::{self as raster, Size, png, scale};
use pyo3::exceptions::PyValueError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyIterator, PyString};

use crate::raw::Blob;

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<Header>()?;
    module.add_class::<Raster>()?;
    module.add_function(wrap_pyfunction!(read_header, module)?)?;
    module.add_function(wrap_pyfunction!(payload_start, module)?)?;
    module.add_function(wrap_pyfunction!(from_base64, module)?)?;
    module.add_function(wrap_pyfunction!(to_base64, module)?)
}

/// Lends out a string's bytes. Only ASCII can be lent without leaving a copy in the string.
fn with_text<T>(text: &Bound<'_, PyAny>, read: impl FnOnce(&[u8]) -> T) -> PyResult<T> {
    let py = text.py();
    if let Ok(blob) = text.cast_exact::<Blob>() {
        return Ok(read(blob.get().ascii(py)));
    }
    let text = text.cast::<PyString>()?;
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
    alpha: bool,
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
    let found = match data.cast::<PyBytes>() {
        Ok(file) => header::from_bytes(file.as_bytes()),
        Err(_) => with_text(data, |text| header::from_base64(payload(text)))?,
    };
    Ok(found.map(|found| Header {
        format: found.format,
        width: found.width,
        height: found.height,
        animated: found.animated,
        alpha: found.alpha,
        complete: found.complete,
        bytes: found.bytes,
    }))
}

#[pyfunction]
#[pyo3(signature = (text, /))]
fn payload_start(text: &Bound<'_, PyAny>) -> PyResult<usize> {
    with_text(text, source::payload_start)
}

#[pyfunction]
#[pyo3(signature = (text, /))]
fn from_base64<'py>(text: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyBytes>> {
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

/// Runs `work` without the GIL. A codec's panic on a damaged file is an error like any other.
fn detached<T: Send>(
    py: Python<'_>,
    work: impl Send + FnOnce() -> raster::Result<T>,
) -> PyResult<T> {
    py.detach(|| catch_unwind(AssertUnwindSafe(work)))
        .unwrap_or_else(|_| Err("the codec failed".into()))
        .map_err(|error| match error.downcast::<PyErr>() {
            Ok(raised) => *raised,
            Err(error) => PyValueError::new_err(error.to_string()),
        })
}

#[pyclass(frozen, module = "bytebudget._core")]
struct Raster(raster::Raster);

type RasterProfileExif = (Raster, Option<Vec<u8>>, Option<Vec<u8>>);

#[pymethods]
impl Raster {
    #[staticmethod]
    fn from_png(py: Python<'_>, file: &[u8], to: Size) -> PyResult<Option<RasterProfileExif>> {
        let png = detached(py, || png::read(file, to))?;
        Ok(png.map(|png| (Self(png.raster), png.profile, png.exif)))
    }

    #[staticmethod]
    fn from_rows(
        py: Python<'_>,
        rows: Py<PyIterator>,
        channels: usize,
        size: Size,
        to: Size,
    ) -> PyResult<Self> {
        let pull = |band: &mut Vec<u8>| {
            Python::attach(|py| {
                let next = rows
                    .bind(py)
                    .clone()
                    .next()
                    .ok_or("there are too few rows")??;
                band.extend_from_slice(next.extract().map_err(PyErr::from)?);
                Ok(())
            })
        };
        detached(py, || scale(channels, size, to, pull)).map(Self)
    }

    #[getter]
    fn size(&self) -> Size {
        self.0.size
    }

    #[getter]
    fn channels(&self) -> usize {
        self.0.channels
    }

    fn scaled(&self, py: Python<'_>, to: Size, top: usize, bottom: usize) -> PyResult<Self> {
        detached(py, || self.0.scaled(to, top, bottom)).map(Self)
    }

    fn sample(&self) -> Self {
        Self(self.0.sample())
    }

    fn padded<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyBytes>> {
        let (width, height) = self.0.size;
        PyBytes::new_with(py, width * height * self.0.padded_channels(), |padded| {
            py.detach(|| self.0.copy_padded(padded));
            Ok(())
        })
    }

    fn png(&self, py: Python<'_>, filtered: bool) -> PyResult<Vec<u8>> {
        detached(py, || png::write(&self.0, filtered))
    }
}
