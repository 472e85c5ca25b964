//! The optional hashes of a body, computed as its chunks arrive.

use base64::prelude::{BASE64_STANDARD_NO_PAD, Engine};
use md5::Md5;
use sha2::digest::DynDigest;
use sha2::{Digest, Sha256, Sha512};

use crate::base::{LinkError, Reason};

pub(crate) type Sha256Sum = [u8; 32];

/// Decodes a published MD5, SHA-256 or SHA-512, in hex or in either alphabet of base64. The
/// text's length tells which it is.
pub(crate) fn parse_digest(text: &str) -> Result<Box<[u8]>, LinkError> {
    let text = text.trim();
    let bytes = match text.len() {
        32 | 64 | 128 => hex::decode(text).ok(),
        _ => {
            let standard = text.trim_end_matches('=').replace('-', "+").replace('_', "/");
            BASE64_STANDARD_NO_PAD.decode(standard).ok()
        }
    };
    bytes.filter(|it| matches!(it.len(), 16 | 32 | 64)).map(Into::into).ok_or_else(|| {
        let detail = "the expected digest is no MD5, SHA-256 or SHA-512 in hex or base64";
        LinkError::new(Reason::HashMismatch, detail)
    })
}

pub(crate) struct Digests {
    sha256: Option<Box<Sha256>>,
    expected: Box<[u8]>,
    /// Computes the MD5 or SHA-512, when `expected` is one of those.
    other: Option<Box<dyn DynDigest + Send + Sync>>,
}

impl Digests {
    /// `expected` comes from [`parse_digest`], or is empty.
    pub fn new(wants_sha256: bool, expected: &[u8]) -> Self {
        Self {
            sha256: (wants_sha256 || expected.len() == 32).then(Box::default),
            other: match expected.len() {
                16 => Some(Box::new(Md5::new())),
                64 => Some(Box::new(Sha512::new())),
                _ => None,
            },
            expected: expected.into(),
        }
    }

    pub fn expects_one(&self) -> bool {
        !self.expected.is_empty()
    }

    /// Forgets the bytes so far.
    pub fn reset(&mut self) {
        *self = Self::new(self.sha256.is_some(), &self.expected);
    }

    pub fn enable_sha256(&mut self) {
        self.sha256.get_or_insert_default();
    }

    pub fn update(&mut self, chunk: &[u8]) {
        if let Some(hash) = &mut self.sha256 {
            Digest::update(&mut **hash, chunk);
        }
        if let Some(hash) = &mut self.other {
            hash.update(chunk);
        }
    }

    pub fn sha256(&self) -> Option<Sha256Sum> {
        self.sha256.as_deref().map(|hash| Digest::finalize(hash.clone()).into())
    }

    pub fn verify(&mut self) -> Result<(), LinkError> {
        if self.expected.is_empty() {
            return Ok(());
        }
        let actual = match self.other.take() {
            Some(hash) => hash.finalize().into_vec(),
            None => self.sha256().map(Vec::from).unwrap_or_default(),
        };
        if *actual == *self.expected {
            return Ok(());
        }
        let (expected, actual) = (hex::encode(&self.expected), hex::encode(actual));
        Err(LinkError::new(Reason::HashMismatch, format!("expected {expected}, got {actual}")))
    }
}
