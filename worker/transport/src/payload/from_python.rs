//! Reads a Python value as the type that Rust has declared for it.
//!
//! Python cannot know whether an array is meant as a `Buffer` or as a `Vec`, so here it serves as either.

use std::borrow::Borrow;
use std::fmt;

use float8::{F8E4M3, F8E5M2};
use half::{bf16, f16};
use rankwise_proto::element::ElementKind;
use rmpv::Value;
use serde::Deserialize;
use serde::de::value::MapAccessDeserializer;
use serde::de::{
    self, DeserializeOwned, DeserializeSeed, Deserializer, IntoDeserializer, Unexpected, Visitor,
};

use super::error::CodecError;
use super::numbers::Numbers;
use super::stubs::{self, Array};

/// Why a value is not of its declared type.
#[derive(Debug, thiserror::Error)]
#[error("{problem}")]
struct Mismatch {
    /// Where in the value, as Python would write it.
    path: String,
    problem: String,
}

impl Mismatch {
    fn under(self, key: impl fmt::Display) -> Self {
        Self { path: format!("[{key}]{}", self.path), ..self }
    }
}

impl de::Error for Mismatch {
    fn custom<T: fmt::Display>(problem: T) -> Self {
        Self { path: String::new(), problem: problem.to_string() }
    }

    fn invalid_type(found: Unexpected<'_>, expected: &dyn de::Expected) -> Self {
        match found {
            Unexpected::Bytes(bytes) if matches!(Array::from_stub(bytes), Ok(Some(_))) => {
                Self::custom(format_args!(
                    "an array cannot stand for {expected} here; drop an axis if it has one too many, and else use `tolist()`"
                ))
            }
            Unexpected::Bytes(bytes) if stubs::is_remote(bytes) => {
                Self::custom(format_args!("invalid type: a `Remote`, expected {expected}"))
            }
            _ => Self::custom(format_args!("invalid type: {found}, expected {expected}")),
        }
    }
}

pub(super) fn read<T: DeserializeOwned + 'static>(value: &Value) -> Result<T, CodecError> {
    if let Some(array) = array_in(value).filter(|array| array.shape().len() == 1)
        && let Ok(copied) = (Numbers { kind: array.kind, bytes: &array.block }).read()
    {
        return Ok(copied);
    }
    T::deserialize(Reader(value)).map_err(|mismatch| explain(&mismatch, value, std::any::type_name::<T>()))
}

fn explain(Mismatch { path, problem }: &Mismatch, value: &Value, declared: &str) -> CodecError {
    let is_in_name = |letter: char| letter.is_alphanumeric() || letter == '_';
    let without_module = |before: String, part| format!("{}{part}", before.trim_end_matches(is_in_name));
    let declared = declared.split("::").fold(String::new(), without_module);
    let place = if path.is_empty() { String::new() } else { format!("at {path}: ") };
    let given = describe(value);
    CodecError::new(format_args!("Python gave {given}, and Rust declares `{declared}`: {place}{problem}"))
}

fn describe(value: &Value) -> String {
    if let Some(array) = array_in(value) {
        return format!("an array of {} with the shape {:?}", array.kind, array.shape());
    }
    let name = match value {
        Value::Nil => "`None`",
        Value::Boolean(_) => "a `bool`",
        Value::Integer(_) => "an `int`",
        Value::F32(_) | Value::F64(_) => "a `float`",
        Value::String(_) => "a `str`",
        Value::Binary(bytes) if stubs::is_remote(bytes) => "a `Remote`",
        Value::Binary(_) | Value::Ext(..) => "`bytes`",
        Value::Array(_) => "a `list`",
        Value::Map(_) => "a `dict`",
    };
    name.to_owned()
}

fn array_in(value: &Value) -> Option<Array> {
    if let Value::Binary(bytes) = value { Array::from_stub(bytes).ok()? } else { None }
}

fn visit_items<'de, V: Visitor<'de>>(
    items: impl ExactSizeIterator<Item: Borrow<Value>>,
    visitor: V,
) -> Result<V::Value, Mismatch> {
    let count = items.len();
    let mut items = Items(items.enumerate());
    let value = visitor.visit_seq(&mut items)?;
    match items.0.len() {
        0 => Ok(value),
        left => Err(de::Error::custom(format_args!("it has {count} items, expected {}", count - left))),
    }
}

/// Along the first axis.
fn visit_array<'de, V: Visitor<'de>>(array: &Array, visitor: V) -> Result<V::Value, Mismatch> {
    let (kind, shape) = (array.kind, array.shape());
    if shape.len() == 1 {
        return visit_items(Numbers { kind, bytes: &array.block }.values(), visitor);
    }
    let size = array.block.len().checked_div(shape[0]).unwrap_or(0);
    let row = |index| {
        let row = Array::shaped(kind, array.block.slice(index * size, size), &shape[1..]);
        row.and_then(|row| row.attach()).map_or(Value::Nil, Value::Binary)
    };
    visit_items((0..shape[0]).map(row), visitor)
}

#[derive(Clone, Copy)]
struct Reader<'a>(&'a Value);

impl Reader<'_> {
    /// Python got one of 128 bits as `bytes`.
    fn wide_integer(self) -> Option<[u8; 16]> {
        if let Value::Binary(bytes) = self.0 { bytes[..].try_into().ok() } else { None }
    }
}

impl<'de> Deserializer<'de> for Reader<'_> {
    type Error = Mismatch;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Mismatch> {
        match self.0 {
            Value::Nil => visitor.visit_unit(),
            Value::Boolean(value) => visitor.visit_bool(*value),
            Value::Integer(value) => match value.as_u64() {
                Some(value) => visitor.visit_u64(value),
                None => visitor.visit_i64(value.as_i64().unwrap_or_default()),
            },
            Value::F32(value) => visitor.visit_f32(*value),
            Value::F64(value) => visitor.visit_f64(*value),
            Value::String(text) => {
                visitor.visit_str(str::from_utf8(text.as_bytes()).map_err(de::Error::custom)?)
            }
            // A `Buffer` reads its stub itself, also once serde has kept it for `flatten` or an enum.
            Value::Binary(bytes) | Value::Ext(_, bytes) => visitor.visit_bytes(bytes),
            Value::Array(items) => visit_items(items.iter(), visitor),
            Value::Map(entries) => visitor.visit_map(Entries { unread: entries.iter(), current: None }),
        }
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Mismatch> {
        match self.0 {
            Value::Binary(bytes) if !stubs::is_remote(bytes) => {
                match Array::from_stub(bytes).map_err(de::Error::custom)? {
                    Some(array) => visit_array(&array, visitor),
                    None => visit_items(Numbers { kind: ElementKind::U8, bytes }.values(), visitor),
                }
            }
            _ => self.deserialize_any(visitor),
        }
    }

    fn deserialize_byte_buf<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Mismatch> {
        match array_in(self.0) {
            Some(array) => visit_array(&array, visitor),
            None => self.deserialize_any(visitor),
        }
    }

    fn deserialize_tuple<V: Visitor<'de>>(self, _: usize, visitor: V) -> Result<V::Value, Mismatch> {
        self.deserialize_seq(visitor)
    }

    fn deserialize_tuple_struct<V: Visitor<'de>>(
        self,
        _: &str,
        _: usize,
        visitor: V,
    ) -> Result<V::Value, Mismatch> {
        self.deserialize_seq(visitor)
    }

    /// serde would fill a struct from a list by position, whatever a named tuple calls its fields.
    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Mismatch> {
        if self.0.is_array() {
            return Err(de::Error::custom("a list or a tuple has no keys; use a dict or a dataclass"));
        }
        self.deserialize_any(visitor)
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &str,
        _: &[&str],
        visitor: V,
    ) -> Result<V::Value, Mismatch> {
        self.deserialize_map(visitor)
    }

    /// Python got it as an empty list.
    fn deserialize_unit_struct<V: Visitor<'de>>(self, _: &str, visitor: V) -> Result<V::Value, Mismatch> {
        if self.0.as_array().is_some_and(Vec::is_empty) {
            visitor.visit_unit()
        } else {
            self.deserialize_any(visitor)
        }
    }

    fn deserialize_u128<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Mismatch> {
        match self.wide_integer() {
            Some(bytes) => visitor.visit_u128(u128::from_be_bytes(bytes)),
            None => self.deserialize_any(visitor),
        }
    }

    fn deserialize_i128<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Mismatch> {
        match self.wide_integer() {
            Some(bytes) => visitor.visit_i128(i128::from_be_bytes(bytes)),
            None => self.deserialize_any(visitor),
        }
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Mismatch> {
        if self.0.is_nil() { visitor.visit_none() } else { visitor.visit_some(self) }
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        name: &str,
        visitor: V,
    ) -> Result<V::Value, Mismatch> {
        // The one field of these is their bits.
        let bits_of: fn(f64) -> u16 = match name {
            "f16" => |number| f16::from_f64(number).to_bits(),
            "bf16" => |number| bf16::from_f64(number).to_bits(),
            "f8e4m3" => |number| F8E4M3::from_f64(number).to_bits().into(),
            "f8e5m2" => |number| F8E5M2::from_f64(number).to_bits().into(),
            _ => return visitor.visit_newtype_struct(self),
        };
        if let Value::Integer(_) = self.0 {
            let problem =
                format!("an `int` may be the bits or the value of an `{name}`; use a float, or a `Buffer`");
            return Err(de::Error::custom(problem));
        }
        visitor.visit_newtype_struct(bits_of(f64::deserialize(self)?).into_deserializer())
    }

    /// A variant's name, or a dict with that as its one key.
    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &str,
        _: &[&str],
        visitor: V,
    ) -> Result<V::Value, Mismatch> {
        match (self.0.as_str(), self.0.as_map().map(Vec::as_slice)) {
            (Some(name), _) => visitor.visit_enum(name.into_deserializer()),
            (_, Some(entry @ [_])) => visitor
                .visit_enum(MapAccessDeserializer::new(Entries { unread: entry.iter(), current: None })),
            _ => self.deserialize_any(visitor),
        }
    }

    fn deserialize_ignored_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Mismatch> {
        visitor.visit_unit()
    }

    fn is_human_readable(&self) -> bool {
        false
    }

    serde::forward_to_deserialize_any! {
        bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes unit identifier
    }
}

struct Items<I>(std::iter::Enumerate<I>);

impl<'de, I: ExactSizeIterator<Item: Borrow<Value>>> de::SeqAccess<'de> for Items<I> {
    type Error = Mismatch;

    fn next_element_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>, Mismatch> {
        let Some((index, item)) = self.0.next() else { return Ok(None) };
        seed.deserialize(Reader(item.borrow())).map(Some).map_err(|mismatch| mismatch.under(index))
    }

    fn size_hint(&self) -> Option<usize> {
        Some(self.0.len())
    }
}

struct Entries<'a> {
    unread: std::slice::Iter<'a, (Value, Value)>,
    /// The one whose key has been read.
    current: Option<&'a (Value, Value)>,
}

impl<'de> de::MapAccess<'de> for Entries<'_> {
    type Error = Mismatch;

    fn next_key_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>, Mismatch> {
        self.current = self.unread.next();
        self.current.map(|(key, _)| seed.deserialize(Reader(key))).transpose()
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, Mismatch> {
        let (key, value) = self.current.take().ok_or_else(|| de::Error::custom("a value has no key"))?;
        seed.deserialize(Reader(value)).map_err(|mismatch| mismatch.under(key))
    }
}
