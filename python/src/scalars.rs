//! The pickles of single numbers and short texts, and of lists of them, without the pickler. Setting that up costs more
//! than a call's way to its rank, and on a list it spends most of its time looking for repeats.

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyFloat, PyInt, PyList, PyString};

/// Pickle's opcodes.
const NONE: u8 = b'N';
const TRUE: u8 = 0x88;
const FALSE: u8 = 0x89;
const INT: u8 = b'J';
const FLOAT: u8 = b'G';
const SHORT_TEXT: u8 = 0x8c;
const EMPTY_LIST: u8 = b']';
const MARK: u8 = b'(';
const APPEND_MARKED: u8 = b'e';
const STOP: u8 = b'.';

fn write_scalar(value: &Bound<'_, PyAny>, into: &mut Vec<u8>) -> Option<()> {
    if let Ok(text) = value.cast_exact::<PyString>() {
        let text = text.to_str().ok()?;
        into.extend_from_slice(&[SHORT_TEXT, text.len().try_into().ok()?]);
        into.extend_from_slice(text.as_bytes());
    } else if let Ok(number) = value.cast_exact::<PyInt>() {
        let number: i32 = number.extract().ok()?;
        into.push(INT);
        into.extend_from_slice(&number.to_le_bytes());
    } else if let Ok(number) = value.cast_exact::<PyFloat>() {
        into.push(FLOAT);
        into.extend_from_slice(&number.value().to_be_bytes());
    } else if let Ok(switch) = value.cast_exact::<PyBool>() {
        into.push(if switch.is_true() { TRUE } else { FALSE });
    } else if value.is_none() {
        into.push(NONE);
    } else {
        return None;
    }
    Some(())
}

/// Appends the pickle. For any other value it gives `None`, and what it has appended is of no use.
pub fn write(value: &Bound<'_, PyAny>, into: &mut Vec<u8>) -> Option<()> {
    if let Ok(list) = value.cast_exact::<PyList>() {
        into.extend_from_slice(&[EMPTY_LIST, MARK]);
        list.iter().try_for_each(|member| write_scalar(&member, into))?;
        into.push(APPEND_MARKED);
    } else {
        write_scalar(value, into)?;
    }
    into.push(STOP);
    Some(())
}

/// The value of a pickle that [`write`] made of one scalar.
pub fn read<'py>(py: Python<'py>, pickle: &[u8]) -> Option<Bound<'py, PyAny>> {
    let value = match pickle.strip_suffix(&[STOP])? {
        [NONE] => py.None().into_bound_py_any(py),
        [switch @ (TRUE | FALSE)] => (*switch == TRUE).into_bound_py_any(py),
        [INT, bytes @ ..] => i32::from_le_bytes(bytes.try_into().ok()?).into_bound_py_any(py),
        [FLOAT, bytes @ ..] => f64::from_be_bytes(bytes.try_into().ok()?).into_bound_py_any(py),
        [SHORT_TEXT, len, text @ ..] if text.len() == usize::from(*len) => {
            str::from_utf8(text).ok()?.into_bound_py_any(py)
        }
        _ => return None,
    };
    value.ok()
}
