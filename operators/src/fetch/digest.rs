//! The optional hashes of a body, computed as its chunks arrive.

use md5::Md5;
use sha2::digest::DynDigest;
use sha2::{Digest, Sha256, Sha512};

use super::error::{LinkError, Reason};

pub(super) type Sha256Sum = [u8; 32];

#[derive(Default)]
pub(super) struct Digests {
    sha256: Option<Box<Sha256>>,
    expected: Vec<u8>,
    /// The hash behind `expected`, unless that is SHA-256.
    other: Option<Box<dyn DynDigest + Send + Sync>>,
}

impl Digests {
    pub fn enable_sha256(&mut self) {
        self.sha256.get_or_insert_default();
    }

    pub fn expect(&mut self, hex: &str) -> Result<(), LinkError> {
        self.expected = hex::decode(hex.trim()).unwrap_or_default();
        match self.expected.len() {
            16 => self.other = Some(Box::new(Md5::new())),
            32 => self.enable_sha256(),
            64 => self.other = Some(Box::new(Sha512::new())),
            _ => {
                let detail = "the expected digest is not 32, 64 or 128 hexadecimal digits";
                return Err(LinkError::new(Reason::HashMismatch, detail));
            }
        }
        Ok(())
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
        if actual == self.expected {
            return Ok(());
        }
        let (expected, actual) = (hex::encode(&self.expected), hex::encode(actual));
        Err(LinkError::new(Reason::HashMismatch, format!("expected {expected}, got {actual}")))
    }
}
