//! The one walk over Python objects, with its limits and its errors.
//!
//! It keeps its own stack, so depth costs none of the thread's. Other code can run at any step (a
//! model's dump, a finaliser, another thread), so it owns a reference to all it looks at and
//! assumes nothing about a container staying as it was.

use bytebudget_core::dialect::Scalar;
use bytebudget_core::{MAX_DEPTH, MAX_VALUES};
use pyo3::exceptions::PyException;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PyString};

use crate::cpython;
use crate::gil::GilTimer;
use crate::node::{in_place, scalar, to_builtin, to_builtin_scalar};
use bytebudget_core::text::Text;

pyo3::import_exception!(bytebudget.errors, RequestError);

/// An object counts each time it appears, so this and `MAX_VALUES` stop lists that share their
/// items from multiplying the work without end.
const MAX_CHARACTERS: u64 = 8_000_000_000;

pub trait Visitor<'py> {
    /// Whether subclasses of str, and bytes-likes, must be copied to exact builtins.
    const NEEDS_EXACT_TYPES: bool = true;

    fn open(&mut self, _is_dict: bool) {}

    /// The key of the value that comes next.
    fn key(&mut self, _key: Leaf<'_, 'py>) -> PyResult<()> {
        Ok(())
    }

    fn value(&mut self, value: Leaf<'_, 'py>) -> PyResult<()>;

    /// `parents` lead from the root to the container.
    fn close(&mut self, _container: &Container<'py>, _parents: &[Container<'py>]) -> PyResult<()> {
        Ok(())
    }
}

#[derive(Clone, Copy)]
pub struct Leaf<'a, 'py> {
    pub scalar: Scalar<'a>,
    pub object: &'a Bound<'py, PyAny>,
    /// Whether `object` stands in for something of another type.
    pub converted: bool,
}

/// A dict or list, and how far the walk has come in it.
pub struct Container<'py> {
    /// An exact dict or list.
    pub object: Bound<'py, PyAny>,
    /// What `object` was converted from, if anything.
    pub source: Option<Bound<'py, PyAny>>,
    pub is_dict: bool,
    /// The items reached so far.
    pub len: usize,
    /// The key last reached, in a dict.
    key: Option<Bound<'py, PyAny>>,
    position: isize,
}

impl<'py> Container<'py> {
    /// The key or index last reached.
    pub fn step(&self) -> PyResult<Bound<'py, PyAny>> {
        match &self.key {
            Some(key) => Ok(key.clone()),
            None => Ok((self.len - 1).into_pyobject(self.object.py())?.into_any()),
        }
    }

    fn identity(&self) -> &Bound<'py, PyAny> {
        self.source.as_ref().unwrap_or(&self.object)
    }

    #[inline(always)]
    fn next(&mut self) -> Option<Bound<'py, PyAny>> {
        let item = if let Ok(dict) = self.object.cast_exact::<PyDict>() {
            let (key, value) = cpython::next_entry(dict, &mut self.position)?;
            self.key = Some(key);
            value
        } else {
            let list = self.object.cast_exact::<PyList>().ok()?;
            (self.len < list.len()).then(|| list.get_item(self.len).ok())??
        };
        self.len += 1;
        Some(item)
    }
}

pub enum Problem {
    Type(String),
    KeyType(String),
    Iterator,
    Cycle,
    TooDeep,
    TooManyValues,
    TooMuchText,
    Raised(PyErr),
}

impl From<PyErr> for Problem {
    fn from(error: PyErr) -> Self {
        Self::Raised(error)
    }
}

/// Shows `root` to `visitor`, depth first. Errors name a path that starts with `name`.
pub fn walk<'py, V: Visitor<'py>>(
    timer: &GilTimer<'py>,
    name: &str,
    root: &Bound<'py, PyAny>,
    visitor: &mut V,
) -> PyResult<()> {
    let mut walk = Walk {
        visitor,
        stack: Vec::with_capacity(8),
        characters: 0,
        number: String::new(),
    };
    walk.run(timer, root)
        .map_err(|problem| explain(timer.py, problem, name, &walk.stack))
}

struct Walk<'a, 'py, V> {
    visitor: &'a mut V,
    stack: Vec<Container<'py>>,
    characters: u64,
    /// The last number that had to be written out.
    number: String,
}

impl<'py, V: Visitor<'py>> Walk<'_, 'py, V> {
    fn run(&mut self, timer: &GilTimer<'py>, root: &Bound<'py, PyAny>) -> Result<(), Problem> {
        let mut object = root.clone();
        for count in 1..=MAX_VALUES {
            if count % 256 == 0 {
                timer.share()?;
            }
            self.visit(object)?;
            match self.next()? {
                Some(next) => object = next,
                None => return Ok(()),
            }
        }
        Err(Problem::TooManyValues)
    }

    /// Moves to the next value, closing the containers that have run out.
    #[inline(always)]
    fn next(&mut self) -> Result<Option<Bound<'py, PyAny>>, Problem> {
        while let Some((container, parents)) = self.stack.split_last_mut() {
            if let Some(value) = container.next() {
                if let Some(key) = &container.key {
                    match key.cast_exact() {
                        Ok(string) => {
                            let scalar = Scalar::Str(cpython::text(string)?);
                            let key = Self::leaf(&mut self.characters, key, scalar)?;
                            self.visitor.key(key)?;
                        }
                        Err(_) => Self::odd_key(self.visitor, &mut self.characters, key)?,
                    }
                }
                return Ok(Some(value));
            }
            self.visitor.close(container, parents)?;
            self.stack.pop();
        }
        Ok(None)
    }

    #[cold]
    fn odd_key(
        visitor: &mut V,
        characters: &mut u64,
        key: &Bound<'py, PyAny>,
    ) -> Result<(), Problem> {
        let number = &mut String::new();
        let builtin = match scalar(key, number)? {
            Some(_) => None,
            None => to_builtin_scalar(key)?,
        };
        let object = builtin.as_ref().unwrap_or(key);
        match scalar(object, number)? {
            None | Some(Scalar::Bytes(_)) => {
                Err(Problem::KeyType(key.get_type().name()?.to_string()))
            }
            Some(scalar) => Ok(visitor.key(Leaf {
                converted: builtin.is_some(),
                ..Self::leaf(characters, object, scalar)?
            })?),
        }
    }

    #[inline(always)]
    fn visit(&mut self, object: Bound<'py, PyAny>) -> Result<(), Problem> {
        if is_container(&object) {
            self.open(object, None)
        } else if let Some(scalar) = scalar(&object, &mut self.number)? {
            let value = Self::leaf(&mut self.characters, &object, scalar)?;
            Ok(self.visitor.value(value)?)
        } else {
            self.odd_value(object)
        }
    }

    #[cold]
    fn odd_value(&mut self, source: Bound<'py, PyAny>) -> Result<(), Problem> {
        if !V::NEEDS_EXACT_TYPES
            && let Some(scalar) = in_place(&source)?
        {
            let value = Self::leaf(&mut self.characters, &source, scalar)?;
            return Ok(self.visitor.value(value)?);
        }
        let mut object = to_builtin(&source)?;
        if !is_container(&object) && scalar(&object, &mut self.number)?.is_none() {
            // A model may dump itself as a subclass.
            object = to_builtin(&object)?;
        }
        if is_container(&object) {
            return self.open(object, Some(source));
        }
        let Some(scalar) = scalar(&object, &mut self.number)? else {
            return Err(Problem::Type(source.get_type().name()?.to_string()));
        };
        Ok(self.visitor.value(Leaf {
            converted: true,
            ..Self::leaf(&mut self.characters, &object, scalar)?
        })?)
    }

    #[inline(always)]
    fn leaf<'a>(
        characters: &mut u64,
        object: &'a Bound<'py, PyAny>,
        scalar: Scalar<'a>,
    ) -> Result<Leaf<'a, 'py>, Problem> {
        *characters += scalar.content_len() as u64;
        if *characters > MAX_CHARACTERS {
            return Err(Problem::TooMuchText);
        }
        Ok(Leaf {
            scalar,
            object,
            converted: false,
        })
    }

    #[inline(always)]
    fn open(
        &mut self,
        object: Bound<'py, PyAny>,
        source: Option<Bound<'py, PyAny>>,
    ) -> Result<(), Problem> {
        let identity = source.as_ref().unwrap_or(&object);
        // Brent's test: a cycle soon comes back to the container at the last power of two.
        if let Some(log) = self.stack.len().checked_ilog2()
            && self.stack[(1 << log) - 1].identity().is(identity)
        {
            return Err(Problem::Cycle);
        }
        if self.stack.len() == MAX_DEPTH {
            return Err(Problem::TooDeep);
        }
        let is_dict = object.is_exact_instance_of::<PyDict>();
        self.visitor.open(is_dict);
        // Unlike `push`, this builds the container in place, which saves a tenth of a small walk.
        self.stack.extend(std::iter::once_with(|| Container {
            object,
            source,
            is_dict,
            len: 0,
            key: None,
            position: 0,
        }));
        Ok(())
    }
}

#[inline(always)]
fn is_container(object: &Bound<'_, PyAny>) -> bool {
    object.is_exact_instance_of::<PyDict>() || object.is_exact_instance_of::<PyList>()
}

#[cold]
fn explain(py: Python<'_>, problem: Problem, name: &str, stack: &[Container<'_>]) -> PyErr {
    let mut cause = None;
    let mut steps = stack;
    let what = match problem {
        Problem::Raised(error) if !error.is_instance_of::<PyException>(py) => return error,
        Problem::Raised(error) => {
            // Only the type: the error's own message may quote the request.
            let kind = error.get_type(py).name().map(|name| name.to_string());
            cause = Some(error);
            format!("raised {} when it was read", kind.unwrap_or_default())
        }
        Problem::Type(kind) => format!("is of type {kind}, which has no JSON form"),
        Problem::KeyType(kind) => {
            steps = &stack[..stack.len() - 1];
            format!("has a key of type {kind}; keys must be str, int, float, bool or None")
        }
        Problem::Iterator => "is an iterator, which reading would use up; pass a list".to_owned(),
        Problem::Cycle => {
            let repeats = |&depth: &usize| {
                let mut parents = stack[..depth].iter();
                parents.any(|parent| parent.identity().is(stack[depth].identity()))
            };
            steps = &stack[..(0..stack.len()).find(repeats).unwrap_or(stack.len())];
            "refers back to a container that holds it".to_owned()
        }
        Problem::TooDeep => format!("is nested more than {MAX_DEPTH} levels deep"),
        Problem::TooManyValues => format!("is past the limit of {MAX_VALUES} values in all"),
        Problem::TooMuchText => format!("is past the limit of {MAX_CHARACTERS} characters in all"),
    };
    let error = RequestError::new_err(format!("{name}{} {what}", path(steps)));
    error.set_cause(py, cause);
    error
}

fn path(steps: &[Container<'_>]) -> String {
    const SHOWN: usize = 16;
    let describe = |container: &Container| {
        let index = container.len.saturating_sub(1);
        match container.key.as_ref().map(field_name) {
            None => format!("[{index}]"),
            Some(Some(name)) => format!(".{name}"),
            Some(None) => format!("[key {index}]"),
        }
    };
    let more = if steps.len() > SHOWN { "..." } else { "" };
    steps.iter().take(SHOWN).map(describe).collect::<String>() + more
}

/// The key, if it looks like the name of a field. Any other may be a user's text.
fn field_name(key: &Bound<'_, PyAny>) -> Option<String> {
    let Text::Ucs1(name) = cpython::text(key.cast::<PyString>().ok()?).ok()? else {
        return None;
    };
    let allowed = |unit: &u8| unit.is_ascii_alphanumeric() || b"_-$".contains(unit);
    ((1..=32).contains(&name.len()) && name.iter().all(allowed))
        .then(|| String::from_utf8_lossy(name).into_owned())
}
