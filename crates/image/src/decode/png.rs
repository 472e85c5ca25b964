//! PNG of every depth, reduced to 8 bits.

use std::cell::Cell;
use std::io::{self, Read, Write};

use flate2::read::ZlibDecoder;
use lodepng::{ColorType, Decoder, DecompressSettings, Image};

use super::{Opened, Problem, without_prefix};
use crate::layout::Size;
use crate::pixels::{Color, Pixels};

const LARGEST_PROFILE: u64 = 4 << 20;

thread_local! {
    /// The limit for `inflate`, which lodepng calls with no argument of ours.
    static MOST_INFLATED: Cell<u64> = const { Cell::new(0) };
}

pub(super) fn open(bytes: &[u8]) -> Result<Opened<'_>, Problem> {
    let mut decoder = Decoder::new();
    decoder.read_text_chunks(false);
    decoder.remember_unknown_chunks(false);
    decoder.set_custom_zlib(Some(inflate), std::ptr::null());
    // The header alone, since `inspect` is stricter than a browser about later chunks.
    let (width, height) = decoder.inspect(bytes.get(..33).unwrap_or(bytes))?;
    let (size, stored) = (Size::new(width, height), &decoder.info_png().color);
    let (color, layout) = match stored.is_greyscale_type() {
        _ if stored.is_alpha_type() || chunk(bytes, b"tRNS").is_some() => {
            (Color::Rgba, ColorType::RGBA)
        }
        true => (Color::Grey, ColorType::GREY),
        false => (Color::Rgb, ColorType::RGB),
    };
    let row = (width * stored.bpp() as usize).div_ceil(8);
    let is_interlaced = bytes.get(28) != Some(&0);
    // Each row starts with a filter byte, and interlacing nearly doubles the rows.
    let inflated = (row + if is_interlaced { 4 } else { 1 }).saturating_mul(height);
    let is_converted = stored.colortype() != layout || stored.bitdepth() != 8;
    let memory = [
        // The compressed stream, and two rows for unfiltering.
        bytes.len() + 2 * width * stored.bpp().div_ceil(8) as usize,
        // lodepng grows its buffer for a stream that is not much smaller than the pixels.
        inflated.saturating_mul(if bytes.len() * 3 / 2 > inflated { 3 } else { 1 }),
        if is_interlaced || stored.bpp() < 8 { inflated } else { 0 },
        if is_converted { size.area().saturating_mul(color.channels()) } else { 0 },
    ];
    let decode = move || {
        MOST_INFLATED.set(inflated as u64 + if is_interlaced { 16 } else { 0 });
        decoder.info_raw_mut().colortype = layout;
        // Each of these keeps the allocation.
        let data = match decoder.decode(bytes)? {
            Image::RGBA(it) => {
                Vec::from_iter(it.buffer.into_iter().map(<[u8; 4]>::from)).into_flattened()
            }
            Image::RGB(it) => {
                Vec::from_iter(it.buffer.into_iter().map(<[u8; 3]>::from)).into_flattened()
            }
            Image::Grey(it) => it.buffer.into_iter().map(|grey| grey.value()).collect(),
            other => other.bytes().to_vec(),
        };
        Ok(Pixels { size, color, data })
    };
    Ok(Opened {
        profile: chunk(bytes, b"iCCP").and_then(profile),
        exif: chunk(bytes, b"eXIf").map(|exif| without_prefix(exif).into()),
        ..Opened::new(size, color, memory.into_iter().fold(0, usize::saturating_add), decode)
    })
}

/// lodepng's own has no limit, so a file that claims few pixels could fill the memory.
fn inflate(from: &[u8], to: &mut dyn Write, _: &DecompressSettings) -> Result<(), lodepng::Error> {
    const BROKEN_STREAM: u32 = 23;
    let mut stream = ZlibDecoder::new(from);
    let copied = io::copy(&mut stream.by_ref().take(MOST_INFLATED.get()), to);
    match copied.and_then(|_| stream.read(&mut [0])) {
        Ok(0) => Ok(()),
        _ => Err(lodepng::Error::new(BROKEN_STREAM)),
    }
}

pub(crate) struct Chunk<'a> {
    pub name: &'a [u8; 4],
    pub data: &'a [u8],
    crc: u32,
}

impl Chunk<'_> {
    pub fn has_right_crc(&self) -> bool {
        let mut crc = crc32fast::Hasher::new();
        crc.update(self.name);
        crc.update(self.data);
        crc.finalize() == self.crc
    }
}

/// The whole chunks after the signature. Each is a length, a name, the data and a CRC.
pub(crate) fn chunks(file: &[u8]) -> impl Iterator<Item = Chunk<'_>> {
    let mut rest = file.get(8..).unwrap_or_default();
    std::iter::from_fn(move || {
        let (length, after) = rest.split_first_chunk()?;
        let (name, after) = after.split_first_chunk()?;
        let (data, after) = after.split_at_checked(u32::from_be_bytes(*length) as usize)?;
        let (crc, after) = after.split_first_chunk()?;
        rest = after;
        Some(Chunk { name, data, crc: u32::from_be_bytes(*crc) })
    })
}

fn chunk<'a>(file: &'a [u8], name: &[u8; 4]) -> Option<&'a [u8]> {
    chunks(file).find(|chunk| chunk.name == name).map(|chunk| chunk.data)
}

/// The chunk holds a name, a zero, the number of the compression method, and then the profile.
fn profile(chunk: &[u8]) -> Option<Vec<u8>> {
    let compressed = chunk.get(chunk.iter().position(|byte| *byte == 0)? + 2..)?;
    let mut profile = Vec::new();
    ZlibDecoder::new(compressed).take(LARGEST_PROFILE).read_to_end(&mut profile).ok()?;
    Some(profile)
}
