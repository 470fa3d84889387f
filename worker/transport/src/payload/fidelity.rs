//! Refuses the values that MessagePack would silently change.
//!
//! It writes `None`, `()` and `Some` of either as the same nil, so `Some(None)` would arrive as `None`.

use serde::ser::{self, Serialize};

use super::error::CodecError;

/// Deeper values are refused, because decoding recurses and could overflow the receiver's stack.
pub const MAX_DEPTH: usize = 128;

pub(super) fn check<T: Serialize + ?Sized>(value: &T) -> Result<(), CodecError> {
    value.serialize(Walk { depth: 0, in_some: false })
}

impl ser::Error for CodecError {
    fn custom<T: std::fmt::Display>(message: T) -> Self {
        Self::new(message)
    }
}

#[derive(Clone, Copy)]
struct Walk {
    depth: usize,
    in_some: bool,
}

impl Walk {
    #[inline]
    fn nil(self) -> Result<(), CodecError> {
        if self.in_some {
            return Err(CodecError::new(
                "it holds `Some(None)` or `Some(())`, which would arrive as `None`; \
                 use an enum with a variant for each case",
            ));
        }
        Ok(())
    }

    #[inline]
    fn deeper(self, len: Option<usize>) -> Result<Self, CodecError> {
        fits(len.unwrap_or(0))?;
        if self.depth == MAX_DEPTH {
            return Err(CodecError::new(format!(
                "it is nested more than {MAX_DEPTH} levels deep; flatten it"
            )));
        }
        Ok(Self { depth: self.depth + 1, in_some: false })
    }
}

/// MessagePack lengths have 32 bits, and rmp-serde truncates longer ones.
#[inline]
fn fits(len: usize) -> Result<(), CodecError> {
    u32::try_from(len)
        .map(drop)
        .map_err(|_| CodecError::new(format!("it has a part of {len} items; send it in pieces")))
}

macro_rules! always_exact {
    ($($method:ident($type:ty)),*) => {$(
        #[inline]
        fn $method(self, _: $type) -> Result<(), CodecError> {
            Ok(())
        }
    )*};
}

type Name = &'static str;

impl ser::Serializer for Walk {
    type Ok = ();
    type Error = CodecError;
    type SerializeSeq = Self;
    type SerializeTuple = Self;
    type SerializeTupleStruct = Self;
    type SerializeTupleVariant = Self;
    type SerializeMap = Self;
    type SerializeStruct = Self;
    type SerializeStructVariant = Self;

    always_exact! {
        serialize_bool(bool), serialize_char(char), serialize_f32(f32), serialize_f64(f64),
        serialize_i8(i8), serialize_i16(i16), serialize_i32(i32), serialize_i64(i64), serialize_i128(i128),
        serialize_u8(u8), serialize_u16(u16), serialize_u32(u32), serialize_u64(u64), serialize_u128(u128),
        serialize_unit_struct(Name)
    }

    #[inline]
    fn serialize_str(self, text: &str) -> Result<(), CodecError> {
        fits(text.len())
    }

    fn serialize_bytes(self, bytes: &[u8]) -> Result<(), CodecError> {
        fits(bytes.len())
    }

    fn serialize_none(self) -> Result<(), CodecError> {
        self.nil()
    }

    fn serialize_unit(self) -> Result<(), CodecError> {
        self.nil()
    }

    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Result<(), CodecError> {
        value.serialize(Self { in_some: true, ..self })
    }

    fn serialize_unit_variant(self, _: Name, _: u32, _: Name) -> Result<(), CodecError> {
        Ok(())
    }

    fn serialize_newtype_struct<T: Serialize + ?Sized>(self, _: Name, value: &T) -> Result<(), CodecError> {
        value.serialize(self)
    }

    fn serialize_newtype_variant<T>(self, _: Name, _: u32, _: Name, value: &T) -> Result<(), CodecError>
    where
        T: Serialize + ?Sized,
    {
        value.serialize(self.deeper(None)?)
    }

    fn serialize_seq(self, len: Option<usize>) -> Result<Self, CodecError> {
        self.deeper(len)
    }

    fn serialize_tuple(self, _: usize) -> Result<Self, CodecError> {
        self.deeper(None)
    }

    fn serialize_tuple_struct(self, _: Name, _: usize) -> Result<Self, CodecError> {
        self.deeper(None)
    }

    fn serialize_tuple_variant(self, _: Name, _: u32, _: Name, _: usize) -> Result<Self, CodecError> {
        self.deeper(None)
    }

    fn serialize_map(self, len: Option<usize>) -> Result<Self, CodecError> {
        self.deeper(len)
    }

    fn serialize_struct(self, _: Name, _: usize) -> Result<Self, CodecError> {
        self.deeper(None)
    }

    fn serialize_struct_variant(self, _: Name, _: u32, _: Name, _: usize) -> Result<Self, CodecError> {
        self.deeper(None)
    }

    fn is_human_readable(&self) -> bool {
        false
    }
}

macro_rules! walk_members {
    ($($trait:ident { $($method:ident($($key:ty)?)),* })*) => {$(
        impl ser::$trait for Walk {
            type Ok = ();
            type Error = CodecError;

            $(#[inline]
            fn $method<T: Serialize + ?Sized>(&mut self, $(_: $key,)? value: &T) -> Result<(), CodecError> {
                value.serialize(*self)
            })*

            fn end(self) -> Result<(), CodecError> {
                Ok(())
            }
        }
    )*};
}

walk_members! {
    SerializeSeq { serialize_element() }
    SerializeTuple { serialize_element() }
    SerializeTupleStruct { serialize_field() }
    SerializeTupleVariant { serialize_field() }
    SerializeMap { serialize_key(), serialize_value() }
    SerializeStruct { serialize_field(Name) }
    SerializeStructVariant { serialize_field(Name) }
}
