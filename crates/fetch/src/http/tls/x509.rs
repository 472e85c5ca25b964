//! Reads the few fields of a certificate that rustls does not expose (RFC 5280, section 4.1).
//!
//! Nothing here checks a signature or decides whether an issuer is trusted. `der` decodes, and only
//! the fields that we need: a full X.509 parser would refuse a certificate for a flaw in any other.

use der::asn1::{AnyRef, ObjectIdentifier as Oid};
use der::{Decode, Reader, SliceReader, Tag, Tagged};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;

const COMMON_NAME: Oid = Oid::new_unwrap("2.5.4.3");
const SUBJECT_ALT_NAME: Oid = Oid::new_unwrap("2.5.29.17");
const AUTHORITY_INFO_ACCESS: Oid = Oid::new_unwrap("1.3.6.1.5.5.7.1.1");
const CA_ISSUERS: Oid = Oid::new_unwrap("1.3.6.1.5.5.7.48.2");

// The numbers of tagged fields.
const VERSION: u32 = 0;
const EXTENSIONS: u32 = 3;
const URI: u32 = 6;

/// The encodings of the values in `bytes`, up to the first that is malformed.
fn encodings(bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    let mut reader = SliceReader::new(bytes).ok();
    std::iter::from_fn(move || reader.as_mut()?.tlv_bytes().ok())
}

fn values(bytes: &[u8]) -> impl Iterator<Item = AnyRef<'_>> {
    encodings(bytes).map_while(|it| AnyRef::from_der(it).ok())
}

fn children(value: AnyRef<'_>) -> impl Iterator<Item = AnyRef<'_>> {
    values(value.value())
}

fn is_field(value: &AnyRef, wanted: u32) -> bool {
    matches!(value.tag(), Tag::ContextSpecific { number, .. } if number.value() == wanted)
}

fn field(sequence: AnyRef<'_>, number: u32) -> Option<AnyRef<'_>> {
    children(sequence).find(|it| is_field(it, number))
}

/// The last field of a sequence, if the sequence starts with this object identifier.
fn value_for(sequence: AnyRef<'_>, oid: Oid) -> Option<AnyRef<'_>> {
    let mut fields = children(sequence);
    fields.next().filter(|first| first.decode_as() == Ok(oid)).and(fields.last())
}

pub(crate) struct Certificate<'a> {
    issuer: AnyRef<'a>,
    subject: AnyRef<'a>,
    extensions: Option<AnyRef<'a>>,
}

impl<'a> Certificate<'a> {
    pub fn parse(der: &'a [u8]) -> Option<Self> {
        let signed = children(values(der).next()?).next()?;
        // After an optional version: serial number, algorithm, issuer, validity and subject.
        let mut fields = children(signed).skip_while(|it| is_field(it, VERSION));
        let (issuer, subject) = (fields.nth(2)?, fields.nth(1)?);
        let extensions = field(signed, EXTENSIONS).and_then(|it| children(it).next());
        Some(Self { issuer, subject, extensions })
    }

    /// Compares names only.
    pub fn names_as_issuer(&self, other: &Certificate) -> bool {
        self.issuer == other.subject
    }

    /// The URLs at which the issuer's certificate is published.
    pub fn issuer_urls(&self) -> impl Iterator<Item = &'a str> {
        let places = self.extension(AUTHORITY_INFO_ACCESS).into_iter().flat_map(children);
        let names = places.filter_map(|place| value_for(place, CA_ISSUERS));
        names.filter(|it| is_field(it, URI)).filter_map(|it| str::from_utf8(it.value()).ok())
    }

    /// The subject's common name, unless the certificate lists its host names in the modern way.
    pub fn only_name(&self) -> Option<&'a [u8]> {
        let mut attributes = children(self.subject).flat_map(children);
        let name = attributes.find_map(|attribute| value_for(attribute, COMMON_NAME))?;
        self.extension(SUBJECT_ALT_NAME).is_none().then_some(name.value())
    }

    fn extension(&self, oid: Oid) -> Option<AnyRef<'a>> {
        children(children(self.extensions?).find_map(|it| value_for(it, oid))?).next()
    }
}

/// The certificates in a file that is DER, PEM or a PKCS #7 bundle.
pub(crate) fn certificates_in(file: &[u8]) -> Vec<CertificateDer<'static>> {
    // A bundle's content, and the certificates in that, are each the field `[0]`.
    let bundle = || field(children(field(values(file).next()?, 0)?).next()?, 0);
    match bundle() {
        Some(bundle) => encodings(bundle.value()).map(|it| it.to_vec().into()).collect(),
        None if Certificate::parse(file).is_some() => vec![file.to_vec().into()],
        None => CertificateDer::pem_slice_iter(file).map_while(Result::ok).collect(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cut_or_damaged_certificate_is_read_without_a_panic() {
        let whole = rcgen::generate_simple_self_signed(["a.test".to_owned()]).unwrap().cert;
        let whole = whole.der().to_vec();
        assert_eq!(certificates_in(&whole).len(), 1);
        for at in 0..whole.len() {
            assert!(certificates_in(&whole[..at]).is_empty());
            for byte in [0, 0x1f, 0x80, 0x84, 0xff] {
                let mut damaged = whole.clone();
                damaged[at] = byte;
                certificates_in(&damaged);
                Certificate::parse(&damaged).map(|it| (it.only_name(), it.issuer_urls().count()));
            }
        }
    }
}
