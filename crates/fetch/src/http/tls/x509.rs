//! Reads the few fields of a certificate that rustls does not expose (RFC 5280, section 4.1).
//!
//! Nothing here checks a signature or decides whether an issuer is trusted.

use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;

const OID: u8 = 0x06;
/// The tags of fields that are numbered `[0]`, `[3]` and `[6]` in the standards.
const FIELD_0: u8 = 0xa0;
const EXTENSIONS: u8 = 0xa3;
const URI: u8 = 0x86;

// Object identifiers, as DER encodes them.
const COMMON_NAME: &[u8] = &[0x55, 4, 3];
const SUBJECT_ALT_NAME: &[u8] = &[0x55, 29, 17];
const AUTHORITY_INFO_ACCESS: &[u8] = &[0x2b, 6, 1, 5, 5, 7, 1, 1];
const CA_ISSUERS: &[u8] = &[0x2b, 6, 1, 5, 5, 7, 48, 2];

/// One DER value.
#[derive(Clone, Copy)]
struct Value<'a> {
    tag: u8,
    content: &'a [u8],
    /// The content with the tag and length in front of it.
    whole: &'a [u8],
}

impl<'a> Value<'a> {
    fn at_start_of(bytes: &'a [u8]) -> Option<Self> {
        let (header, length) = match *bytes {
            [_, length @ 0..=0x7f, ..] => (2, usize::from(length)),
            [_, 0x81, length, ..] => (3, usize::from(length)),
            [_, 0x82, high, low, ..] => (4, usize::from(u16::from_be_bytes([high, low]))),
            _ => return None,
        };
        let whole = bytes.get(..header + length)?;
        Some(Self { tag: bytes[0], content: &whole[header..], whole })
    }

    fn children(self) -> impl Iterator<Item = Self> {
        let mut rest = self.content;
        std::iter::from_fn(move || {
            let child = Self::at_start_of(rest)?;
            rest = &rest[child.whole.len()..];
            Some(child)
        })
    }

    fn child(self, tag: u8) -> Option<Self> {
        self.children().find(|child| child.tag == tag)
    }

    /// The last field of a sequence, if the sequence starts with this object identifier.
    fn value_for(self, oid: &[u8]) -> Option<Self> {
        self.child(OID).filter(|found| found.content == oid).and(self.children().last())
    }
}

pub(crate) struct Certificate<'a> {
    issuer: Value<'a>,
    subject: Value<'a>,
    extensions: Option<Value<'a>>,
}

impl<'a> Certificate<'a> {
    pub fn parse(der: &'a [u8]) -> Option<Self> {
        let signed = Value::at_start_of(der)?.children().next()?;
        // After an optional version: serial number, algorithm, issuer, validity and subject.
        let mut fields = signed.children().skip_while(|field| field.tag == FIELD_0);
        let (issuer, subject) = (fields.nth(2)?, fields.nth(1)?);
        let extensions = signed.child(EXTENSIONS).and_then(|field| field.children().next());
        Some(Self { issuer, subject, extensions })
    }

    /// Compares names only.
    pub fn names_as_issuer(&self, other: &Certificate) -> bool {
        self.issuer.content == other.subject.content
    }

    /// The URLs at which the issuer's certificate is published.
    pub fn issuer_urls(&self) -> impl Iterator<Item = &'a str> {
        let places = self.extension(AUTHORITY_INFO_ACCESS).into_iter().flat_map(Value::children);
        let names = places.filter_map(|place| place.value_for(CA_ISSUERS));
        names.filter(|name| name.tag == URI).filter_map(|name| str::from_utf8(name.content).ok())
    }

    /// The subject's common name, unless the certificate lists its host names in the modern way.
    pub fn only_name(&self) -> Option<&'a [u8]> {
        let mut attributes = self.subject.children().flat_map(Value::children);
        let name = attributes.find_map(|attribute| attribute.value_for(COMMON_NAME))?;
        self.extension(SUBJECT_ALT_NAME).is_none().then_some(name.content)
    }

    fn extension(&self, oid: &[u8]) -> Option<Value<'a>> {
        self.extensions?.children().find_map(|it| it.value_for(oid))?.children().next()
    }
}

/// The certificates in a file that is DER, PEM or a PKCS #7 bundle.
pub(crate) fn certificates_in(file: &[u8]) -> Vec<CertificateDer<'static>> {
    let bundle = || Value::at_start_of(file)?.child(FIELD_0)?.children().next()?.child(FIELD_0);
    match bundle() {
        Some(bundle) => bundle.children().map(|it| it.whole.to_vec().into()).collect(),
        None if Certificate::parse(file).is_some() => vec![file.to_vec().into()],
        None => CertificateDer::pem_slice_iter(file).map_while(Result::ok).collect(),
    }
}
