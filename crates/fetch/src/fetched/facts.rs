//! What is known about a fetched value, which fills the columns beside it.

use blobflow_blob::{BlobValue, SideColumn};

use crate::queue::{Body, Failure};
use crate::staging::Values;

/// A fact about a BLOB that gets a column of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Detail {
    /// `NAME_size`: the bytes stored, summed over a collection's elements.
    Size,
    /// `NAME_content_type`: what the server declared. Scalar columns only.
    ContentType,
    /// `NAME_sha256`, in hex. Scalar columns only.
    Sha256,
    /// `NAME_final_url`: where the redirects led, without passwords and signatures. Scalar columns only.
    FinalUrl,
}

impl Detail {
    pub(super) const ALL: [Self; 4] = [Self::Size, Self::ContentType, Self::Sha256, Self::FinalUrl];

    pub(super) fn side(self) -> SideColumn {
        match self {
            Self::Size => SideColumn::Size,
            Self::ContentType => SideColumn::ContentType,
            Self::Sha256 => SideColumn::Sha256,
            Self::FinalUrl => SideColumn::FinalUrl,
        }
    }
}

/// What is known about one row's value in a BLOB column.
#[derive(Default)]
pub struct Facts {
    /// Why elements are NULL.
    pub failures: Vec<Failure>,
    /// `None` if no element has bytes.
    pub size: Option<u64>,
    /// The hash of the bytes as served.
    pub sha256: Option<Box<[u8; 32]>>,
    content_type: Option<Box<str>>,
    final_url: Option<Box<str>>,
    /// The values of a transform's columns, for each element.
    pub transformed: Option<Box<BlobValue<Values>>>,
}

impl Facts {
    /// The writer of a streamed body adds its size or its failure.
    pub fn of(value: &BlobValue<Body>) -> Self {
        let mut facts = Self::default();
        for body in value.elements() {
            match body {
                Body::Null(failure) => facts.failures.push(failure.clone()),
                Body::Streamed(..) => {}
                Body::Inline(_) | Body::Staged(_) => *facts.size.get_or_insert(0) += body.size(),
            }
        }
        if let BlobValue::Scalar(Body::Staged(staged)) = value {
            facts.content_type = staged.content_type().map(Box::from);
            facts.final_url = staged.final_url().map(Box::from);
            facts.sha256 = staged.sha256().map(Box::new);
        }
        if value.elements().any(|body| body.values().is_some_and(|values| !values.is_empty())) {
            let values = value.as_ref().filter_map(|_, body| body.values().cloned());
            facts.transformed = Some(values.into());
        }
        facts
    }

    pub(super) fn side(&self, column: SideColumn) -> BlobValue<String> {
        let text = match column {
            SideColumn::Error => Failure::describe(&self.failures),
            SideColumn::Size => self.size.map(|size| size.to_string()),
            SideColumn::ContentType => self.content_type.as_deref().map(str::to_owned),
            SideColumn::Sha256 => self.sha256.as_deref().map(hex::encode),
            SideColumn::FinalUrl => self.final_url.as_deref().map(str::to_owned),
        };
        text.map_or(BlobValue::Null, BlobValue::Scalar)
    }

    /// The transform's value of this name, in the shape of the BLOB value.
    pub(super) fn transform_value(&self, name: &str) -> BlobValue<String> {
        let Some(all) = self.transformed.as_deref() else { return BlobValue::Null };
        let pick = |_, values: &Values| Some(values.iter().find(|it| it.0 == name)?.1.clone());
        all.as_ref().filter_map(pick)
    }
}
