//! Counts the pages of a whole PDF.

use std::sync::Arc;

use blobflow_fetch::{Reason, Rejection};
use hayro_syntax::{LoadPdfError, Pdf};
use memchr::memmem;

/// Readers look for the signature within this many bytes of the start, and for the end marker as far
/// from the end.
const MARGIN: usize = 1024;

/// `None` if it is no PDF. The count is absent if it needs a password.
pub(crate) fn pages<B>(file: &B) -> Option<Result<Option<usize>, Rejection>>
where
    B: AsRef<[u8]> + Clone + Send + Sync + 'static,
{
    let (bytes, bad) =
        (file.as_ref(), |problem| Err(Rejection::because(Reason::BadMedia, problem)));
    memmem::find(&bytes[..bytes.len().min(MARGIN)], b"%PDF-")?;
    // The parser would rebuild what is left of a cut file.
    if !is_whole(bytes) {
        return Some(bad("the PDF is cut short"));
    }
    Some(match Pdf::new(Arc::new(file.clone())) {
        Ok(pdf) if !pdf.pages().is_empty() => Ok(Some(pdf.pages().len())),
        Err(LoadPdfError::Decryption(_)) => Ok(None),
        _ => bad("the PDF is damaged, or has no pages"),
    })
}

/// A linearized or updated file has end markers before its last, and objects follow those.
fn is_whole(bytes: &[u8]) -> bool {
    let padding =
        bytes.iter().rev().take_while(|byte| **byte == 0 || byte.is_ascii_whitespace()).count();
    let end = &bytes[(bytes.len() - padding).saturating_sub(MARGIN)..bytes.len() - padding];
    memmem::rfind(end, b"%%EOF").is_some_and(|at| memmem::find(&end[at..], b" obj").is_none())
}
