//! Stands between the MessagePack deserializer and a user's type, and makes each `Vec` of numbers from its stub.

use std::any::type_name;
use std::fmt;

use serde::de::{
    DeserializeSeed, Deserializer, EnumAccess, Error, MapAccess, SeqAccess, VariantAccess, Visitor,
};

use super::inner_vecs::WithStubs;
use super::numbers::Numbers;

/// A deserializer, or whatever passes between one and the type that it reads.
pub(super) struct Reader<'a, T> {
    pub inner: T,
    pub value: &'a WithStubs<'a>,
}

impl<'a> WithStubs<'a> {
    #[inline]
    fn around<T>(&'a self, inner: T) -> Reader<'a, T> {
        Reader { inner, value: self }
    }
}

/// Whether `V` is serde's own visitor for a `Vec` of numbers. A user's may make other numbers of those that it is given.
#[inline]
fn makes_plain_vec<'de, V: Visitor<'de>>() -> bool {
    Numbers::have_type(typeid::of::<V::Value>()) && is_of_serde(type_name::<V>())
}

fn is_of_serde(visitor: &str) -> bool {
    visitor.starts_with("serde::") || visitor.starts_with("serde_core::")
}

type Name = &'static str;
type Names = &'static [Name];

macro_rules! pass_visitor {
    ($($method:ident($($argument:ident: $type:ty),*))*) => {$(
        #[inline]
        fn $method<V: Visitor<'de>>(self, $($argument: $type,)* visitor: V) -> Result<V::Value, Self::Error> {
            self.inner.$method($($argument,)* self.value.around(visitor))
        }
    )*};
}

/// Asked for a sequence, rmp-serde would give a stub byte by byte.
macro_rules! pass_sequence {
    ($($method:ident($($argument:ident: $type:ty),*))*) => {$(
        #[inline]
        fn $method<V: Visitor<'de>>(self, $($argument: $type,)* visitor: V) -> Result<V::Value, Self::Error> {
            if self.value.has_stubs() {
                return self.deserialize_any(visitor);
            }
            self.inner.$method($($argument,)* self.value.around(visitor))
        }
    )*};
}

impl<'de, D: Deserializer<'de>> Deserializer<'de> for Reader<'_, D> {
    type Error = D::Error;

    pass_visitor! {
        deserialize_any() deserialize_option() deserialize_map()
        deserialize_newtype_struct(name: Name)
        deserialize_struct(name: Name, fields: Names) deserialize_enum(name: Name, variants: Names)
        deserialize_bool() deserialize_char() deserialize_f32() deserialize_f64()
        deserialize_i8() deserialize_i16() deserialize_i32() deserialize_i64() deserialize_i128()
        deserialize_u8() deserialize_u16() deserialize_u32() deserialize_u64() deserialize_u128()
        deserialize_str() deserialize_string() deserialize_bytes() deserialize_byte_buf() deserialize_identifier()
        deserialize_unit() deserialize_unit_struct(name: Name) deserialize_ignored_any()
    }

    pass_sequence! {
        deserialize_seq() deserialize_tuple(len: usize) deserialize_tuple_struct(name: Name, len: usize)
    }

    fn is_human_readable(&self) -> bool {
        false
    }
}

macro_rules! pass_value {
    ($($method:ident($($argument:ident: $type:ty)?))*) => {$(
        #[inline]
        fn $method<E: Error>(self, $($argument: $type)?) -> Result<V::Value, E> {
            self.inner.$method($($argument)?)
        }
    )*};
}

macro_rules! pass_access {
    ($($method:ident($trait:ident))*) => {$(
        #[inline]
        fn $method<A: $trait<'de>>(self, access: A) -> Result<V::Value, A::Error> {
            self.inner.$method(self.value.around(access))
        }
    )*};
}

impl<'de, V: Visitor<'de>> Visitor<'de> for Reader<'_, V> {
    type Value = V::Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.inner.expecting(f)
    }

    pass_value! {
        visit_bool(value: bool) visit_char(value: char) visit_f32(value: f32) visit_f64(value: f64)
        visit_i8(value: i8) visit_i16(value: i16) visit_i32(value: i32) visit_i64(value: i64) visit_i128(value: i128)
        visit_u8(value: u8) visit_u16(value: u16) visit_u32(value: u32) visit_u64(value: u64) visit_u128(value: u128)
        visit_str(text: &str) visit_borrowed_str(text: &'de str) visit_string(text: String)
        visit_bytes(bytes: &[u8]) visit_byte_buf(bytes: Vec<u8>) visit_none() visit_unit()
    }

    pass_access! {
        visit_some(Deserializer) visit_newtype_struct(Deserializer)
        visit_seq(SeqAccess) visit_map(MapAccess) visit_enum(EnumAccess)
    }

    #[inline]
    fn visit_borrowed_bytes<E: Error>(self, bytes: &'de [u8]) -> Result<V::Value, E> {
        if !self.value.is_stub(bytes) {
            return self.inner.visit_borrowed_bytes(bytes);
        }
        let numbers = makes_plain_vec::<V>().then(|| self.value.read(bytes, |numbers| numbers.to_vec()));
        numbers.flatten().ok_or_else(|| E::custom("it must be read without its stubs"))
    }
}

impl<'de, S: DeserializeSeed<'de>> DeserializeSeed<'de> for Reader<'_, S> {
    type Value = S::Value;

    #[inline]
    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<S::Value, D::Error> {
        self.inner.deserialize(self.value.around(deserializer))
    }
}

impl<'de, A: SeqAccess<'de>> SeqAccess<'de> for Reader<'_, A> {
    type Error = A::Error;

    #[inline]
    fn next_element_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>, A::Error> {
        self.inner.next_element_seed(self.value.around(seed))
    }

    fn size_hint(&self) -> Option<usize> {
        self.inner.size_hint()
    }
}

impl<'de, A: MapAccess<'de>> MapAccess<'de> for Reader<'_, A> {
    type Error = A::Error;

    #[inline]
    fn next_key_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>, A::Error> {
        self.inner.next_key_seed(self.value.around(seed))
    }

    #[inline]
    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, A::Error> {
        self.inner.next_value_seed(self.value.around(seed))
    }

    fn size_hint(&self) -> Option<usize> {
        self.inner.size_hint()
    }
}

impl<'a, 'de, A: EnumAccess<'de>> EnumAccess<'de> for Reader<'a, A> {
    type Error = A::Error;
    type Variant = Reader<'a, A::Variant>;

    #[inline]
    fn variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Result<(S::Value, Self::Variant), A::Error> {
        let (name, variant) = self.inner.variant_seed(seed)?;
        Ok((name, self.value.around(variant)))
    }
}

impl<'de, A: VariantAccess<'de>> VariantAccess<'de> for Reader<'_, A> {
    type Error = A::Error;

    fn unit_variant(self) -> Result<(), A::Error> {
        self.inner.unit_variant()
    }

    #[inline]
    fn newtype_variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Result<S::Value, A::Error> {
        self.inner.newtype_variant_seed(self.value.around(seed))
    }

    pass_visitor! { tuple_variant(len: usize) struct_variant(fields: Names) }
}
