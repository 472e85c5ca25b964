//! What a release has stored or named keeps working.

mod command;
mod stored;

use std::path::Path;

/// Unpacks what `release` stored for `case`. See `tests/fixtures/README.md`.
fn unpack(release: &str, case: &str, folder: &Path) {
    let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures");
    let archive = std::fs::File::open(fixtures.join(format!("{release}/{case}.tar.zst"))).unwrap();
    tar::Archive::new(zstd::Decoder::new(archive).unwrap()).unpack(folder).unwrap();
}
