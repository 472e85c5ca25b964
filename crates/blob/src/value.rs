//! One row's value in a BLOB column.

use bytes::Bytes;

/// The shape of a BLOB column. A file does not record it: the table's schema does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Layout {
    /// `BLOB`
    Scalar,
    /// `ARRAY<BLOB>`
    Array,
    /// `MAP<K, BLOB>`
    Map,
}

/// One row's value, whose elements are `T`: their bytes, or where they lie in a file.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum BlobValue<T = Bytes> {
    /// No value.
    Null,
    /// The row keeps the value that an older file gives it.
    Placeholder,
    /// One BLOB.
    Scalar(T),
    /// BLOBs in order, each of which may be NULL.
    Array(Vec<Option<T>>),
    /// BLOBs by key. Keys are unique, and encoded as Paimon does: text as UTF-8, binary as it is,
    /// and integers little-endian at their width.
    Map(Vec<(Option<Bytes>, Option<T>)>),
}

impl<T> BlobValue<T> {
    /// The elements that are not NULL, in order.
    pub fn elements(&self) -> impl Iterator<Item = &T> {
        let (scalar, array, map) = match self {
            Self::Null | Self::Placeholder => (None, &[][..], &[][..]),
            Self::Scalar(element) => (Some(element), &[][..], &[][..]),
            Self::Array(elements) => (None, &elements[..], &[][..]),
            Self::Map(entries) => (None, &[][..], &entries[..]),
        };
        scalar.into_iter().chain(array.iter().flatten()).chain(map.iter().flat_map(|it| &it.1))
    }

    /// Like [`BlobValue::elements`], for changing them.
    #[doc(hidden)]
    pub fn elements_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.positions_mut().map(|(_, element)| element)
    }

    /// The elements that are not NULL, each with its position.
    #[doc(hidden)]
    pub fn positions_mut(&mut self) -> impl Iterator<Item = (usize, &mut T)> {
        let (scalar, array, map) = match self {
            Self::Null | Self::Placeholder => (None, &mut [][..], &mut [][..]),
            Self::Scalar(element) => (Some(element), &mut [][..], &mut [][..]),
            Self::Array(elements) => (None, &mut elements[..], &mut [][..]),
            Self::Map(entries) => (None, &mut [][..], &mut entries[..]),
        };
        let slots = array.iter_mut().chain(map.iter_mut().map(|it| &mut it.1)).map(Option::as_mut);
        scalar.map(Some).into_iter().chain(slots).enumerate().filter_map(|(at, it)| Some((at, it?)))
    }

    /// The same shape, with references to the elements.
    #[doc(hidden)]
    pub fn as_ref(&self) -> BlobValue<&T> {
        match self {
            Self::Null => BlobValue::Null,
            Self::Placeholder => BlobValue::Placeholder,
            Self::Scalar(element) => BlobValue::Scalar(element),
            Self::Array(all) => BlobValue::Array(all.iter().map(Option::as_ref).collect()),
            Self::Map(all) => {
                BlobValue::Map(all.iter().map(|(key, it)| (key.clone(), it.as_ref())).collect())
            }
        }
    }

    /// Converts each element that is not NULL, in order.
    pub fn map<U>(self, mut convert: impl FnMut(T) -> U) -> BlobValue<U> {
        self.filter_map(|_, element| Some(convert(element)))
    }

    /// Like [`BlobValue::map`], with each element's position. `None` makes it NULL.
    #[doc(hidden)]
    pub fn filter_map<U>(self, mut f: impl FnMut(usize, T) -> Option<U>) -> BlobValue<U> {
        let mut at = |position, element: Option<T>| element.and_then(|it| f(position, it));
        match self {
            Self::Null => BlobValue::Null,
            Self::Placeholder => BlobValue::Placeholder,
            Self::Scalar(element) => {
                at(0, Some(element)).map_or(BlobValue::Null, BlobValue::Scalar)
            }
            Self::Array(all) => {
                BlobValue::Array(all.into_iter().enumerate().map(|(n, it)| at(n, it)).collect())
            }
            Self::Map(all) => {
                let entries = all.into_iter().enumerate().map(|(n, (key, it))| (key, at(n, it)));
                BlobValue::Map(entries.collect())
            }
        }
    }
}
