//! A value's "shape": hashes of its kinds of number (unsigned, signed, float, bool) and its names.
//!
//! postcard stores no types, so the bytes of `101_u64` are also those of `-51_i64`, and two fields
//! or variants that change places get each other's values. A checkpoint keeps a digest beside each
//! value, and a restore that decodes another one is refused.
//!
//! The digest ignores changes that postcard reads back correctly: an integer's width, a type's name,
//! and a map that became a list of pairs. It also ignores the order of elements, since a hash map's
//! order varies.

use serde::{Serialize, Serializer, ser};

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Shape {
    numbers: u64,
    /// Of the fields and variants, each with its position.
    names: u64,
}

impl Shape {
    pub(super) fn digest(self) -> u64 {
        self.numbers.wrapping_add(self.names)
    }

    /// A tuple has no names, and checkpoints of version 2 left them out.
    pub(super) fn fits(self, saved_digest: u64) -> bool {
        saved_digest == self.digest() || saved_digest == self.numbers
    }
}

pub(super) fn of(value: &impl Serialize) -> postcard::Result<Shape> {
    let mut shape = Shape::default();
    add(&mut shape, value).map(|()| shape)
}

/// Adds an element to the shape of a list.
pub(super) fn add(shape: &mut Shape, element: &impl Serialize) -> postcard::Result<()> {
    element.serialize(Walker { shape, field: 0 })
}

struct Walker<'a> {
    shape: &'a mut Shape,
    /// The value's position in its struct or tuple, so that swapping two fields changes the digest.
    field: u64,
}

impl Walker<'_> {
    fn count(self, kind: u64) -> postcard::Result<()> {
        let mixed = (self.field << 8 | kind).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        self.shape.numbers = self.shape.numbers.wrapping_add(mixed ^ mixed >> 29);
        Ok(())
    }

    fn name(&mut self, position: impl Into<u64>, name: Name) {
        let hash = xxhash_rust::xxh3::xxh3_64_with_seed(name.as_bytes(), position.into());
        self.shape.names = self.shape.names.wrapping_add(hash);
    }

    fn visit(&mut self, field: u64, value: &(impl Serialize + ?Sized)) -> postcard::Result<()> {
        value.serialize(Walker { shape: self.shape, field })
    }

    fn next_field(&mut self, value: &(impl Serialize + ?Sized)) -> postcard::Result<()> {
        self.field += 1;
        self.visit(self.field - 1, value)
    }
}

type Name = &'static str;

macro_rules! counted {
    ($($method:ident($type:ty) = $kind:literal,)*) => {
        $(fn $method(self, _: $type) -> postcard::Result<()> {
            self.count($kind)
        })*
    };
}

macro_rules! ignored {
    ($($method:ident($($type:ty),*),)*) => {
        $(fn $method(self, $(_: $type),*) -> postcard::Result<()> {
            Ok(())
        })*
    };
}

macro_rules! compound {
    ($($method:ident($($type:ty),*) -> $associated:ident,)*) => {
        $(type $associated = Self;

        fn $method(self, $(_: $type),*) -> postcard::Result<Self> {
            Ok(Self { field: 0, ..self })
        })*
    };
}

macro_rules! variants {
    ($($method:ident -> $associated:ident,)*) => {
        $(type $associated = Self;

        fn $method(mut self, _: Name, index: u32, name: Name, _: usize) -> postcard::Result<Self> {
            self.name(index, name);
            Ok(Self { field: 0, ..self })
        })*
    };
}

impl Serializer for Walker<'_> {
    type Ok = ();
    type Error = postcard::Error;

    counted! {
        serialize_u16(u16) = 1,
        serialize_u32(u32) = 1,
        serialize_u64(u64) = 1,
        serialize_u128(u128) = 1,
        serialize_i16(i16) = 2,
        serialize_i32(i32) = 2,
        serialize_i64(i64) = 2,
        serialize_i128(i128) = 2,
        serialize_i8(i8) = 3,
        serialize_f32(f32) = 4,
        serialize_f64(f64) = 5,
        serialize_bool(bool) = 6,
    }

    // Text, bytes and a list of `u8` are stored alike.
    ignored! {
        serialize_u8(u8),
        serialize_char(char),
        serialize_str(&str),
        serialize_bytes(&[u8]),
        serialize_none(),
        serialize_unit(),
        serialize_unit_struct(Name),
    }

    compound! {
        serialize_seq(Option<usize>) -> SerializeSeq,
        serialize_map(Option<usize>) -> SerializeMap,
        serialize_tuple(usize) -> SerializeTuple,
        serialize_tuple_struct(Name, usize) -> SerializeTupleStruct,
        serialize_struct(Name, usize) -> SerializeStruct,
    }

    variants! {
        serialize_tuple_variant -> SerializeTupleVariant,
        serialize_struct_variant -> SerializeStructVariant,
    }

    fn serialize_unit_variant(mut self, _: Name, index: u32, name: Name) -> postcard::Result<()> {
        self.name(index, name);
        Ok(())
    }

    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> postcard::Result<()> {
        value.serialize(self)
    }

    fn serialize_newtype_struct<T: Serialize + ?Sized>(
        self,
        _: Name,
        value: &T,
    ) -> postcard::Result<()> {
        value.serialize(self)
    }

    fn serialize_newtype_variant<T: Serialize + ?Sized>(
        mut self,
        _: Name,
        index: u32,
        name: Name,
        value: &T,
    ) -> postcard::Result<()> {
        self.name(index, name);
        self.visit(0, value)
    }

    fn is_human_readable(&self) -> bool {
        false
    }
}

macro_rules! fields {
    ($($trait:ident::$method:ident($($name:ident)?),)*) => {
        $(impl ser::$trait for Walker<'_> {
            type Ok = ();
            type Error = postcard::Error;

            fn $method<T: Serialize + ?Sized>(&mut self, $($name: Name,)? value: &T) -> postcard::Result<()> {
                $(self.name(self.field, $name);)?
                self.next_field(value)
            }

            fn end(self) -> postcard::Result<()> {
                Ok(())
            }
        })*
    };
}

fields! {
    SerializeTuple::serialize_element(),
    SerializeTupleStruct::serialize_field(),
    SerializeTupleVariant::serialize_field(),
    SerializeStruct::serialize_field(name),
    SerializeStructVariant::serialize_field(name),
}

impl ser::SerializeSeq for Walker<'_> {
    type Ok = ();
    type Error = postcard::Error;

    fn serialize_element<T: Serialize + ?Sized>(&mut self, value: &T) -> postcard::Result<()> {
        self.visit(0, value)
    }

    fn end(self) -> postcard::Result<()> {
        Ok(())
    }
}

impl ser::SerializeMap for Walker<'_> {
    type Ok = ();
    type Error = postcard::Error;

    fn serialize_key<T: Serialize + ?Sized>(&mut self, key: &T) -> postcard::Result<()> {
        self.visit(0, key)
    }

    fn serialize_value<T: Serialize + ?Sized>(&mut self, value: &T) -> postcard::Result<()> {
        self.visit(1, value)
    }

    fn end(self) -> postcard::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    /// Checkpoints hold these digests, so they must never change.
    #[test]
    fn the_digest_is_stable_and_tells_kinds_but_not_widths_apart() {
        assert_eq!(
            of(&(7_u32, -1_i64, "text", Some(0.5_f64))).unwrap().digest(),
            14_961_718_584_143_962_137
        );
        assert_eq!(of(&(1_u8..2)).unwrap().digest(), 5_918_614_250_765_144_611);
        assert_eq!(of(&7_u32), of(&7_u64));
        assert_eq!(of(&BTreeMap::from([(1_u64, 2_i32)])), of(&vec![(1_u64, 2_i32)]));
        assert_ne!(of(&101_u64), of(&-51_i64));
        assert_ne!(of(&(1_u64, 1_i64)), of(&(1_i64, 1_u64)));
    }
}
