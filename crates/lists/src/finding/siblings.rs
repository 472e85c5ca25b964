//! Which of the files that lie side by side are media, and which describe one of those.

use super::listing::is_temporary;

/// The extensions of captions, labels and metadata.
const NOTES: [&str; 8] = ["txt", "json", "caption", "text", "cls", "lab", "srt", "vtt"];

/// Whether a file or folder is none of the user's own. Cameras start names with `_`, so that is no sign.
pub(crate) fn is_clutter(name: &[u8]) -> bool {
    const NAMES: [&str; 5] = ["Thumbs.db", "desktop.ini", "_SUCCESS", "__MACOSX", "lost+found"];
    is_temporary(name)
        || (name.starts_with(b"__") && name.ends_with(b"__"))
        || NAMES.iter().any(|it| name.eq_ignore_ascii_case(it.as_bytes()))
}

/// A path without its last extension, and that extension.
pub(crate) fn split_extension(path: &[u8]) -> (&[u8], &[u8]) {
    match path.iter().rposition(|byte| b"./".contains(byte)) {
        Some(at) if path[at] == b'.' => (&path[..at], &path[at + 1..]),
        _ => (path, &[]),
    }
}

/// The file's extension in lower case, if it is one of those that describe media.
pub(crate) fn note_kind(path: &[u8]) -> Option<&'static str> {
    NOTES.into_iter().find(|it| split_extension(path).1.eq_ignore_ascii_case(it.as_bytes()))
}

/// The names by which a note finds this file: `a.jpg` is described by `a.txt` and by `a.jpg.txt`.
pub(crate) fn names_of_media(path: &[u8]) -> [&[u8]; 2] {
    [split_extension(path).0, path]
}

/// The name of the file that a note describes. yt-dlp writes `a.info.json`.
pub(crate) fn subject_of(note: &[u8]) -> &[u8] {
    let stem = split_extension(note).0;
    stem.strip_suffix(b".info").unwrap_or(stem)
}

/// What a file has in common with all its notes: its path without all that looks like an extension.
pub(super) fn family_of(mut path: &[u8]) -> &[u8] {
    let is_extension = |it: &[u8]| {
        it.len() <= 5
            && it.iter().all(u8::is_ascii_alphanumeric)
            && it.iter().any(u8::is_ascii_alphabetic)
    };
    path = split_extension(path).0;
    while let (stem, extension) = split_extension(path)
        && is_extension(extension)
    {
        path = stem;
    }
    path
}
