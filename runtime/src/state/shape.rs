//! A value's "shape": a hash of which kinds of number it holds (unsigned, signed, float, bool).
//!
//! postcard stores no types, so the bytes of `101_u64` are also those of `-51_i64`. A checkpoint
//! keeps this digest beside each value, and a restore that decodes another one is refused.
//!
//! The digest ignores changes that postcard reads back correctly: an integer's width, names, and a
//! map that became a list of pairs. It also ignores the order of elements, since a hash map's order
//! varies.

use serde::{Serialize, Serializer, ser};

pub(super) fn of(value: &impl Serialize) -> postcard::Result<u64> {
    let mut digest = 0;
    value.serialize(Walker { digest: &mut digest, field: 0 })?;
    Ok(digest)
}

struct Walker<'a> {
    digest: &'a mut u64,
    /// The value's position in its struct or tuple, so that swapping two fields changes the digest.
    field: u64,
}

impl Walker<'_> {
    fn count(self, kind: u64) -> postcard::Result<()> {
        let mixed = (self.field << 8 | kind).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        *self.digest = self.digest.wrapping_add(mixed ^ mixed >> 29);
        Ok(())
    }

    fn visit(&mut self, field: u64, value: &(impl Serialize + ?Sized)) -> postcard::Result<()> {
        value.serialize(Walker { digest: self.digest, field })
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
        serialize_unit_variant(Name, u32, Name),
    }

    compound! {
        serialize_seq(Option<usize>) -> SerializeSeq,
        serialize_map(Option<usize>) -> SerializeMap,
        serialize_tuple(usize) -> SerializeTuple,
        serialize_tuple_struct(Name, usize) -> SerializeTupleStruct,
        serialize_tuple_variant(Name, u32, Name, usize) -> SerializeTupleVariant,
        serialize_struct(Name, usize) -> SerializeStruct,
        serialize_struct_variant(Name, u32, Name, usize) -> SerializeStructVariant,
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
        _: u32,
        _: Name,
        value: &T,
    ) -> postcard::Result<()> {
        self.visit(0, value)
    }

    fn is_human_readable(&self) -> bool {
        false
    }
}

macro_rules! fields {
    ($($trait:ident::$method:ident($($name:ty)?),)*) => {
        $(impl ser::$trait for Walker<'_> {
            type Ok = ();
            type Error = postcard::Error;

            fn $method<T: Serialize + ?Sized>(&mut self, $(_: $name,)? value: &T) -> postcard::Result<()> {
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
    SerializeStruct::serialize_field(Name),
    SerializeStructVariant::serialize_field(Name),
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
            of(&(7_u32, -1_i64, "text", Some(0.5_f64))).unwrap(),
            14_961_718_584_143_962_137
        );
        assert_eq!(of(&7_u32), of(&7_u64));
        assert_eq!(of(&BTreeMap::from([(1_u64, 2_i32)])), of(&vec![(1_u64, 2_i32)]));
        assert_ne!(of(&101_u64), of(&-51_i64));
        assert_ne!(of(&(1_u64, 1_i64)), of(&(1_i64, 1_u64)));
    }
}
