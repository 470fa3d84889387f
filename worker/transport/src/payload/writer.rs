//! Stands between a user's value and the MessagePack serializer.
//!
//! It refuses what MessagePack would silently change: that writes `None`, `()` and `Some` of either as the same nil, so
//! `Some(None)` would arrive as `None`. And it puts a stub in the place of each `Vec` of numbers.

use serde::ser::{self, Error, Serialize, SerializeSeq, Serializer};

use super::inner_vecs::Stubbed;
use super::numbers::Numbers;

/// Deeper values are refused, because decoding recurses and could overflow the receiver's stack.
pub const MAX_DEPTH: usize = 128;

/// Where in the whole value something is.
#[derive(Clone, Copy)]
struct Place<'a> {
    depth: usize,
    is_in_some: bool,
    stubbed: Option<&'a Stubbed>,
}

/// A serializer, one of its compounds, or a value that is to be given to one.
pub(super) struct Writer<'a, T> {
    inner: T,
    place: Place<'a>,
}

impl<'a, T> Writer<'a, T> {
    /// Without `stubbed`, the MessagePack stands alone.
    #[inline]
    pub fn new(value: T, stubbed: Option<&'a Stubbed>) -> Self {
        Self { inner: value, place: Place { depth: 0, is_in_some: false, stubbed } }
    }
}

impl<'a> Place<'a> {
    #[inline]
    fn of<T>(self, inner: T) -> Writer<'a, T> {
        Writer { inner, place: self }
    }

    #[inline]
    fn check_nil<E: Error>(self) -> Result<(), E> {
        if self.is_in_some {
            return Err(E::custom(
                "it holds `Some(None)` or `Some(())`, which would arrive as `None`; \
                 use an enum with a variant for each case",
            ));
        }
        Ok(())
    }

    #[inline]
    fn deeper<E: Error>(self, len: Option<usize>) -> Result<Self, E> {
        fits(len.unwrap_or(0))?;
        if self.depth == MAX_DEPTH {
            return Err(E::custom(format_args!(
                "it is nested more than {MAX_DEPTH} levels deep; flatten it"
            )));
        }
        Ok(Self { depth: self.depth + 1, is_in_some: false, ..self })
    }
}

/// MessagePack lengths have 32 bits, and rmp-serde truncates longer ones.
#[inline]
fn fits<E: Error>(len: usize) -> Result<(), E> {
    u32::try_from(len)
        .map(drop)
        .map_err(|_| E::custom(format_args!("it has a part of {len} items; send it in pieces")))
}

impl<T: Serialize + ?Sized> Serialize for Writer<'_, &T> {
    #[inline]
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.inner.serialize(self.place.of(serializer))
    }
}

type Name = &'static str;

macro_rules! always_exact {
    ($($method:ident($($argument:ident: $type:ty),*))*) => {$(
        #[inline]
        fn $method(self, $($argument: $type),*) -> Result<S::Ok, S::Error> {
            self.inner.$method($($argument),*)
        }
    )*};
}

macro_rules! compounds {
    ($($method:ident($($argument:ident: $type:ty),*) -> $compound:ident of $len:expr;)*) => {$(
        type $compound = Writer<'a, S::$compound>;

        #[inline]
        fn $method(self, $($argument: $type),*) -> Result<Self::$compound, S::Error> {
            let place = self.place.deeper($len)?;
            Ok(place.of(self.inner.$method($($argument),*)?))
        }
    )*};
}

impl<'a, S: Serializer> Serializer for Writer<'a, S> {
    type Ok = S::Ok;
    type Error = S::Error;

    always_exact! {
        serialize_bool(value: bool) serialize_char(value: char) serialize_f32(value: f32) serialize_f64(value: f64)
        serialize_i8(value: i8) serialize_i16(value: i16) serialize_i32(value: i32) serialize_i64(value: i64)
        serialize_u8(value: u8) serialize_u16(value: u16) serialize_u32(value: u32) serialize_u64(value: u64)
        serialize_i128(value: i128) serialize_u128(value: u128)
        serialize_unit_struct(name: Name) serialize_unit_variant(name: Name, index: u32, variant: Name)
    }

    compounds! {
        serialize_seq(len: Option<usize>) -> SerializeSeq of len;
        serialize_map(len: Option<usize>) -> SerializeMap of len;
        serialize_tuple(len: usize) -> SerializeTuple of None;
        serialize_tuple_struct(name: Name, len: usize) -> SerializeTupleStruct of None;
        serialize_struct(name: Name, len: usize) -> SerializeStruct of None;
        serialize_tuple_variant(name: Name, index: u32, variant: Name, len: usize) -> SerializeTupleVariant of None;
        serialize_struct_variant(name: Name, index: u32, variant: Name, len: usize) -> SerializeStructVariant of None;
    }

    #[inline]
    fn serialize_str(self, text: &str) -> Result<S::Ok, S::Error> {
        fits(text.len())?;
        self.inner.serialize_str(text)
    }

    fn serialize_bytes(self, bytes: &[u8]) -> Result<S::Ok, S::Error> {
        fits(bytes.len())?;
        self.inner.serialize_bytes(bytes)
    }

    fn serialize_none(self) -> Result<S::Ok, S::Error> {
        self.place.check_nil()?;
        self.inner.serialize_none()
    }

    fn serialize_unit(self) -> Result<S::Ok, S::Error> {
        self.place.check_nil()?;
        self.inner.serialize_unit()
    }

    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Result<S::Ok, S::Error> {
        self.inner.serialize_some(&Place { is_in_some: true, ..self.place }.of(value))
    }

    fn serialize_newtype_struct<T: Serialize + ?Sized>(
        self,
        name: Name,
        value: &T,
    ) -> Result<S::Ok, S::Error> {
        self.inner.serialize_newtype_struct(name, &self.place.of(value))
    }

    fn serialize_newtype_variant<T>(
        self,
        name: Name,
        index: u32,
        variant: Name,
        value: &T,
    ) -> Result<S::Ok, S::Error>
    where
        T: Serialize + ?Sized,
    {
        self.inner.serialize_newtype_variant(name, index, variant, &self.place.deeper(None)?.of(value))
    }

    /// serde gives a `Vec` here, as a reference.
    fn collect_seq<I: IntoIterator<Item: Serialize>>(self, items: I) -> Result<S::Ok, S::Error> {
        if let Some(stubbed) = self.place.stubbed
            && let Some(numbers) = Numbers::behind(&items)
            && let Some(stub) = stubbed.add(numbers).map_err(Error::custom)?
        {
            self.place.deeper(Some(numbers.bytes.len() / numbers.kind.size()))?;
            return self.inner.serialize_bytes(&stub);
        }
        let mut items = items.into_iter();
        let (fewest, most) = items.size_hint();
        let mut sequence = self.serialize_seq(most.filter(|most| *most == fewest))?;
        items.try_for_each(|item| sequence.serialize_element(&item))?;
        sequence.end()
    }

    fn is_human_readable(&self) -> bool {
        false
    }
}

macro_rules! members {
    ($($trait:ident { $($method:ident($($key:ident)?)),* })*) => {$(
        impl<C: ser::$trait> ser::$trait for Writer<'_, C> {
            type Ok = C::Ok;
            type Error = C::Error;

            $(#[inline]
            fn $method<T: Serialize + ?Sized>(&mut self, $($key: Name,)? value: &T) -> Result<(), C::Error> {
                self.inner.$method($($key,)? &self.place.of(value))
            })*

            #[inline]
            fn end(self) -> Result<C::Ok, C::Error> {
                self.inner.end()
            }
        }
    )*};
}

members! {
    SerializeSeq { serialize_element() }
    SerializeTuple { serialize_element() }
    SerializeTupleStruct { serialize_field() }
    SerializeTupleVariant { serialize_field() }
    SerializeMap { serialize_key(), serialize_value() }
    SerializeStruct { serialize_field(key) }
    SerializeStructVariant { serialize_field(key) }
}
