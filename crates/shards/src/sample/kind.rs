//! Chooses a file's extension from its first bytes, its served type and its URL.

/// The extension for each served type of media.
const SERVED: [(&str, &str); 30] = [
    ("image/jpeg", "jpg"),
    ("image/png", "png"),
    ("image/gif", "gif"),
    ("image/webp", "webp"),
    ("image/avif", "avif"),
    ("image/heic", "heic"),
    ("image/svg+xml", "svg"),
    ("video/mp4", "mp4"),
    ("video/quicktime", "mov"),
    ("video/x-m4v", "m4v"),
    ("video/3gpp", "3gp"),
    ("video/webm", "webm"),
    ("video/x-matroska", "mkv"),
    ("video/ogg", "ogv"),
    ("video/mp2t", "ts"),
    ("video/mpeg", "mpg"),
    ("audio/mp4", "m4a"),
    ("audio/m4a", "m4a"),
    ("audio/x-m4a", "m4a"),
    ("audio/mpeg", "mp3"),
    ("audio/mp3", "mp3"),
    ("audio/aac", "aac"),
    ("audio/ogg", "ogg"),
    ("audio/opus", "opus"),
    ("audio/webm", "webm"),
    ("audio/flac", "flac"),
    ("audio/wav", "wav"),
    ("application/pdf", "pdf"),
    ("application/vnd.apple.mpegurl", "m3u8"),
    ("application/x-mpegurl", "m3u8"),
];

/// Formats whose first bytes are alike, so that what the server says tells them apart.
const FAMILIES: [&[&str]; 3] =
    [&["mp4", "m4a", "m4v", "mov", "3gp"], &["webm", "mkv"], &["ogg", "oga", "ogv", "opus"]];

/// These always start with a signature, so a body without it is something else.
const SIGNED: [&str; 7] = ["jpg", "png", "gif", "webp", "flac", "wav", "m3u8"];

/// The extensions that a URL may give a file. Loaders choose a decoder by extension, and some of
/// those, such as the one for `pkl`, run what they read.
const HARMLESS: &str = "jpg jpeg jpe jfif png gif webp avif heic heif jxl jp2 bmp tif tiff ico svg \
    ppm pgm pbm exr hdr dng dcm mp4 m4v mov mkv webm avi mpg mpeg ts flv wmv ogv mp3 m4a aac wav flac \
    ogg oga opus aiff wma mid pdf epub txt md csv tsv json jsonl xml html htm srt vtt obj stl ply gltf glb";

/// What a body is, as far as its first bytes and its server show.
#[derive(Clone, Copy, Debug, Default)]
pub struct Kind {
    sniffed: Option<&'static str>,
    served: Option<&'static str>,
}

impl Kind {
    pub fn of(head: &[u8], content_type: Option<&str>) -> Self {
        let sniffed = match infer::get(head).map(|kind| kind.extension()) {
            None | Some("xml" | "html") if is_svg(head) => Some("svg"),
            None if head.starts_with(b"#EXTM3U") => Some("m3u8"),
            sniffed => sniffed,
        };
        let media_type =
            content_type.and_then(|it| it.split(';').next()).unwrap_or_default().trim();
        let served = SERVED.iter().find(|it| it.0.eq_ignore_ascii_case(media_type)).map(|it| it.1);
        Self { sniffed, served: served.filter(|it| !SIGNED.contains(it)) }
    }

    /// The bytes come first, then the server, and then the extension of the URL or the path.
    pub(super) fn extension<'a>(self, named: impl FnOnce() -> Option<&'a str>) -> Option<&'a str> {
        let Some(sniffed) = self.sniffed else { return self.served.or_else(named) };
        let Some(family) = FAMILIES.iter().find(|family| family.contains(&sniffed)) else {
            return Some(sniffed);
        };
        let is_kin = |it: &&str| family.contains(it);
        self.served.filter(is_kin).or_else(|| named().filter(is_kin)).or(Some(sniffed))
    }
}

/// Whether the first element, after any declarations and comments, is `svg`.
fn is_svg(head: &[u8]) -> bool {
    let text = head.strip_prefix(b"\xef\xbb\xbf").unwrap_or(head).trim_ascii_start();
    let mut tags = text.split(|byte| *byte == b'<').skip(1);
    let first = tags.find(|tag| tag.first().is_some_and(u8::is_ascii_alphabetic));
    text.starts_with(b"<") && first.is_some_and(|tag| tag.starts_with(b"svg"))
}

pub(super) fn harmless_extension(path: &str) -> Option<String> {
    let extension = std::path::Path::new(path).extension()?.to_str()?;
    Some(extension.to_ascii_lowercase()).filter(|it| HARMLESS.split(' ').any(|known| known == it))
}

/// What Hugging Face `datasets` calls a column of such files.
pub(crate) fn feature_of(file_name: &str) -> Option<&'static str> {
    Some(match file_name.rsplit('.').next()? {
        "jpg" | "jpeg" | "png" | "webp" | "gif" | "bmp" | "tif" | "tiff" => "Image",
        "mp3" | "m4a" | "aac" | "wav" | "flac" | "ogg" | "oga" | "opus" | "aiff" => "Audio",
        "mp4" | "m4v" | "mov" | "mkv" | "webm" | "avi" | "mpg" | "mpeg" => "Video",
        "pdf" => "Pdf",
        _ => return None,
    })
}
