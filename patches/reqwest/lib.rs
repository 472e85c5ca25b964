//! The `paimon` crate asks for reqwest 0.12 with its default TLS, which is OpenSSL. The part of the
//! API that it calls is the same in 0.13, whose TLS is the rustls that blobflow links anyway.

pub use current::*;
