//! Finds the video track of an MP4 or a QuickTime file.
//!
//! Only the few small boxes that describe it are decoded. So the tables of samples cost no memory, and
//! a codec or a maker's box that no parser knows costs no video.

use std::io::{self, Seek};
use std::ops::Range;

use blobflow_fetch::BodyReader;
use mp4_atom::{Atom, Decode, FourCC, Header, Mdhd, Mvhd, ReadFrom};
use mp4_atom::{Stts, Tfhd, Tkhd, Trex, Trun, TrunSamples, Visual};

use crate::codecs;
use crate::container::read_at;
use crate::tracks::Description;

/// No more of a box is read. The largest that is decoded lists the samples of one fragment.
const LARGEST_BOX: u64 = 8 << 20;

/// Where the content of a box lies.
type Span = Range<u64>;
type Result<T> = std::result::Result<T, mp4_atom::Error>;

struct Boxes(BodyReader);

impl Boxes {
    /// Takes the first box of this kind off the front of `within`.
    fn next(&mut self, within: &mut Span, kind: &[u8; 4]) -> Option<Span> {
        while within.end.saturating_sub(within.start) >= 8 {
            self.0.seek(io::SeekFrom::Start(within.start)).ok()?;
            let header = Header::read_from(&mut self.0).ok()?;
            let start = self.0.stream_position().ok()?;
            let end = header.size.map_or(within.end, |size| start.saturating_add(size as u64));
            within.start = end.min(within.end);
            if header.kind == FourCC::new(kind) {
                return Some(start..within.start);
            }
        }
        None
    }

    fn find(&mut self, within: &Span, path: &[&[u8; 4]]) -> Option<Span> {
        path.iter().try_fold(within.clone(), |mut within, kind| self.next(&mut within, kind))
    }

    fn read(&mut self, span: Span) -> io::Result<Vec<u8>> {
        read_at(&mut self.0, span.start, span.end.saturating_sub(span.start).min(LARGEST_BOX))
    }

    /// Like [`Self::next`], and decodes it.
    fn take<A: Atom>(&mut self, within: &mut Span) -> Result<Option<A>> {
        let span = self.next(within, A::KIND.as_ref());
        span.map(|span| A::decode_body(&mut &self.read(span)?[..])).transpose()
    }

    fn require<A: Atom>(&mut self, within: &Span, path: &[&[u8; 4]]) -> Result<A> {
        let mut within = self.find(within, path).unwrap_or_default();
        self.take(&mut within)?.ok_or(mp4_atom::Error::MissingBox(A::KIND))
    }

    /// The ticks that the fragments of a track last.
    fn fragments(&mut self, mvex: &Span, track: u32) -> Result<f64> {
        let (mut defaults, mut usual) = (mvex.clone(), 0);
        while let Some(trex) = self.take::<Trex>(&mut defaults)? {
            usual = if trex.track_id == track { trex.default_sample_duration } else { usual };
        }
        let (mut file, mut ticks) = (0..self.0.size(), 0.0);
        while let Some(mut moof) = self.next(&mut file, b"moof") {
            while let Some(mut traf) = self.next(&mut moof, b"traf") {
                let header: Tfhd = self.require(&traf, &[])?;
                let usual = header.default_sample_duration.unwrap_or(usual);
                while header.track_id == track
                    && let Some(run) = self.take::<Trun>(&mut traf)?
                {
                    ticks += match run.samples {
                        TrunSamples::Explicit(all) => {
                            all.iter().map(|it| f64::from(it.duration.unwrap_or(usual))).sum()
                        }
                        alike => alike.len() as f64 * f64::from(usual),
                    };
                }
            }
        }
        Ok(ticks)
    }
}

/// `None` if it has no video track.
pub(crate) fn video(body: BodyReader) -> Result<Option<Description>> {
    const TABLES: &[&[u8; 4]] = &[b"mdia", b"minf", b"stbl"];
    let (file, boxes) = (0..body.size(), &mut Boxes(body));
    let movie: Mvhd = boxes.require(&file, &[b"moov"])?;
    let moov = boxes.find(&file, &[b"moov"]).unwrap_or_default();
    let seconds = |ticks: f64, scale: u32| ticks / f64::from(scale.max(1));
    let mut tracks = moov.clone();
    while let Some(trak) = boxes.next(&mut tracks, b"trak") {
        let handler = boxes.find(&trak, &[b"mdia", b"hdlr"]).unwrap_or_default();
        if boxes.read(handler)?.get(8..12) != Some(b"vide") {
            continue;
        }
        let track: Tkhd = boxes.require(&trak, &[])?;
        let entries = boxes.find(&trak, &[TABLES, &[b"stsd"]].concat()).unwrap_or_default();
        let entries = boxes.read(entries)?;
        // The version and the number of entries come first.
        let entry = &mut entries.get(8..).unwrap_or_default();
        let codec = codecs::of_sample_entry(Header::decode(entry)?.kind.as_ref());
        // An audiobook keeps the pictures of its chapters in a track that is turned off.
        if !track.enabled && matches!(codec, Some("mjpeg" | "png")) {
            continue;
        }
        let Visual { width, height, .. } = Visual::decode(entry)?;
        let is_turned = track.matrix.a == 0 && track.matrix.b != 0;
        let (width, height) = if is_turned { (height, width) } else { (width, height) };
        let media: Mdhd = boxes.require(&trak, &[b"mdia"])?;
        let seconds = match boxes.find(&moov, &[b"mvex"]) {
            // The track's own duration allows for its edits.
            None if track.duration > 0 => seconds(track.duration as f64, movie.timescale),
            None => seconds(media.duration as f64, media.timescale),
            Some(mvex) => {
                let first = boxes.require::<Stts>(&trak, TABLES)?.entries.into_iter();
                let first = first.map(|it| f64::from(it.sample_count) * f64::from(it.sample_delta));
                let ticks = first.sum::<f64>() + boxes.fragments(&mvex, track.track_id)?;
                seconds(ticks, media.timescale)
            }
        };
        let numbers = vec![("width", width.into()), ("height", height.into())];
        return Ok(Some(Description { seconds, codec, numbers }));
    }
    Ok(None)
}
