//! Compares a response with the kind of file that its URL names.

use std::io::Read;

use http::HeaderMap;
use http::header::{CONTENT_DISPOSITION, CONTENT_ENCODING, CONTENT_TYPE};
use memchr::memmem;
use percent_encoding::percent_decode_str;
use url::Url;

use crate::base::{LinkError, Reason};

/// How much of a body is judged. A PDF's signature may lie anywhere in this many bytes.
pub(crate) const HEAD: usize = 1024;

/// Formats that are never text. `doc` and `xls` are left out, since many are HTML by design.
const BINARY: &str = "jpg jpeg png gif webp mp4 pdf mp3 wav avif heic heif jxl jfif jp2 bmp tif tiff \
    psd dng m4v mov webm mkv avi flv wmv mpg mpeg ogv 3gp m4a aac flac ogg oga opus wma aiff docx \
    xlsx pptx epub zip tar tgz 7z rar parquet npy npz safetensors glb";
const COMPRESSED: &str = "gz bz2 xz zst";
/// Markup and JSON, which a server may unpack before it sends them.
const TEXT: &str = "html htm xml svg json jsonl ndjson geojson";

fn is_among(word: &str, words: &str) -> bool {
    words.split(' ').any(|it| it.eq_ignore_ascii_case(word))
}

/// Splits a path at its extension, which image hosts may follow with a variant, as in `.jpg:large`.
fn split_extension(path: &str) -> (&str, &str) {
    let (stem, rest) = path.rsplit_once('.').unwrap_or((path, ""));
    (stem, rest.split([':', ';', '!', '@']).next().filter(|_| !rest.contains('/')).unwrap_or(""))
}

/// The URL's extension, if that is of a binary format.
fn binary_extension(url: &Url) -> Option<&str> {
    let (stem, extension) = split_extension(url.path());
    let is_binary = is_among(extension, BINARY)
        || (is_among(extension, COMPRESSED) && !is_among(split_extension(stem).1, TEXT));
    (is_binary && !is_wiki_page(stem)).then_some(extension)
}

/// A wiki names its page about a file after the file, as in `/wiki/File:A.jpg`.
fn is_wiki_page(path: &str) -> bool {
    let (folder, name) = path.rsplit_once('/').unwrap_or_default();
    let name = percent_decode_str(name).decode_utf8_lossy();
    let namespace = name.split_once(':').filter(|(_, title)| !title.starts_with("//"));
    folder.ends_with("/wiki")
        || namespace.is_some_and(|(it, _)| it.chars().all(char::is_alphabetic))
}

/// The `Content-Type` without its parameters.
pub(crate) fn media_type(content_type: Option<&str>) -> String {
    content_type.unwrap_or("").split(';').next().unwrap_or("").trim().to_ascii_lowercase()
}

/// Whether the bytes hold no control character that text lacks. Nearly all binary files start with one.
pub(crate) fn may_be_text(head: &[u8]) -> bool {
    !head.iter().take(HEAD).any(|byte| matches!(byte, 0..=8 | 0x0b | 0x0e..=0x1a | 0x1c..=0x1f))
}

/// Objects to a body that starts with `head`, if it is an error page and `url` names a binary file.
/// The bytes decide, since servers give real media any `Content-Type`.
pub(crate) fn check(url: &Url, content_type: Option<&str>, head: &[u8]) -> Result<(), LinkError> {
    let extension = may_be_text(head).then(|| binary_extension(url)).flatten();
    let Some(extension) = extension else { return Ok(()) };
    let head = &head[..head.len().min(HEAD)];
    let text = head.strip_prefix(b"\xef\xbb\xbf").unwrap_or(head).trim_ascii().to_ascii_lowercase();
    let (label, has) =
        (media_type(content_type), |part: &[u8]| memmem::find(&text, part).is_some());
    let is_utf8 = str::from_utf8(&text).map_or_else(|it| it.error_len().is_none(), |_| true);
    let found = match &text[..] {
        [] => "empty",
        _ if has(b"%pdf-") || label == "image/svg+xml" => return Ok(()),
        _ if has(b"<svg") && !has(b"<html") && !has(b"<!doctype html") => return Ok(()),
        [b'<', b'!' | b'?' | b'a'..=b'z', ..] if has(b">") || head.len() == HEAD => "a page",
        [b'{' | b'[', rest @ ..]
            if matches!(rest.trim_ascii(), [b'"' | b'{', _, ..] | b"}" | b"]") =>
        {
            "JSON"
        }
        _ if is_utf8 && label == "text/html" => "a page",
        _ if is_utf8 && label.ends_with("json") => "JSON",
        _ if is_utf8 && label.starts_with("text/") => "text",
        _ => return Ok(()),
    };
    let detail = format!("the URL names a .{extension} file, and the answer is {found}");
    Err(LinkError::new(Reason::NotMedia, detail))
}

/// Whether the `Content-Encoding` is the format of the file itself, as servers label a `.tar.gz`.
pub(crate) fn is_own_packing(url: &Url, headers: &HeaderMap) -> bool {
    let text = |name| headers.get(name).and_then(|value| value.to_str().ok());
    let (extensions, types) = match text(CONTENT_ENCODING).map(str::trim) {
        Some(coding) if is_among(coding, "gzip x-gzip") => (
            "gz tgz svgz",
            "application/gzip application/x-gzip application/x-gtar application/x-tgz",
        ),
        Some(coding) if is_among(coding, "zstd") => ("zst tzst", "application/zstd"),
        Some(coding) if is_among(coding, "br") => ("br", "application/x-brotli"),
        _ => return false,
    };
    let offered_name = text(CONTENT_DISPOSITION).unwrap_or("").trim_end_matches(['"', ';']);
    [url.path(), offered_name].iter().any(|name| is_among(split_extension(name).1, extensions))
        || is_among(&media_type(text(CONTENT_TYPE)), types)
}

/// Whether a body that passed [`is_own_packing`] was compressed for the way after all: it holds the
/// packed file, or an error page.
pub(crate) fn is_wrapper(url: &Url, content_type: Option<&str>, head: &[u8]) -> bool {
    const ZSTD: &[u8] = b"\x28\xb5\x2f\xfd";
    if let Some(rest) = head.strip_prefix(ZSTD) {
        // What is compressed already is stored as it is, right behind the frame's header.
        return memmem::find(&rest[..rest.len().min(24)], ZSTD).is_some();
    }
    let mut inner = Vec::new();
    // The head ends in mid-stream, and what came before that error is all that is needed.
    let _ = flate2::read::GzDecoder::new(head).take(HEAD as u64).read_to_end(&mut inner);
    let is_page = !inner.is_empty() && media_type(content_type) == "text/html";
    inner.starts_with(b"\x1f\x8b") || (is_page && check(url, content_type, &inner).is_err())
}
