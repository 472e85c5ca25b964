//! Describes the main track of a video or a recording.

use std::io::{self, Read, Seek, SeekFrom};

use blobflow_fetch::{BodyReader, Reason, Rejection};
use symphonia::core::codecs::CodecParameters;
use symphonia::core::errors::Error;
use symphonia::core::formats::well_known::FORMAT_ID_WAVE;
use symphonia::core::formats::{FormatOptions, FormatReader, Track, TrackType};
use symphonia::core::io::{MediaSource, MediaSourceStream};
use symphonia::core::units::TimeBase;
use symphonia::default::formats;

use crate::container::Container;
use crate::length::Length;
use crate::transform::Kind;
use crate::{codecs, mp4};

/// Encoders pad and round by up to a few frames.
const SLACK_SECONDS: f64 = 0.1;
const CUT_SHORT: &str = "it is cut short";
const NO_VIDEO: &str = "it has no video track";
const IS_VIDEO: &str = "it is a video";

pub(crate) struct Description {
    pub seconds: f64,
    pub codec: Option<&'static str>,
    /// Each with its column.
    pub numbers: Vec<(&'static str, u32)>,
}

/// A body from the start of its container on.
struct Source {
    body: BodyReader,
    start: u64,
    /// Without it, the parser guesses no duration from the size.
    tells_size: bool,
}

impl Read for Source {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        self.body.read(into)
    }
}

impl Seek for Source {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let to = if let SeekFrom::Start(at) = to {
            SeekFrom::Start(at.saturating_add(self.start))
        } else {
            to
        };
        Ok(self.body.seek(to)?.saturating_sub(self.start))
    }
}

impl MediaSource for Source {
    fn is_seekable(&self) -> bool {
        self.tells_size
    }

    fn byte_len(&self) -> Option<u64> {
        self.tells_size.then(|| self.body.size() - self.start)
    }
}

fn open(
    body: BodyReader,
    (container, start): (Container, u64),
) -> Result<Box<dyn FormatReader>, Error> {
    let mut source =
        Source { body, start, tells_size: !matches!(container, Container::Mp3 | Container::Aac) };
    source.rewind()?;
    let (stream, options) =
        (MediaSourceStream::new(Box::new(source), Default::default()), FormatOptions::default());
    Ok(match container {
        Container::Mp4 | Container::QuickTime => {
            Box::new(formats::IsoMp4Reader::try_new(stream, options)?)
        }
        Container::Matroska | Container::Webm => {
            Box::new(formats::MkvReader::try_new(stream, options)?)
        }
        Container::Ogg => Box::new(formats::OggReader::try_new(stream, options)?),
        Container::Wav => Box::new(formats::WavReader::try_new(stream, options)?),
        Container::Aiff => Box::new(formats::AiffReader::try_new(stream, options)?),
        Container::Flac => Box::new(formats::FlacReader::try_new(stream, options)?),
        Container::Mp3 => Box::new(formats::MpaReader::try_new(stream, options)?),
        Container::Aac => Box::new(formats::AdtsReader::try_new(stream, options)?),
    })
}

fn seconds(ticks: u64, base: TimeBase) -> f64 {
    ticks as f64 * f64::from(base.numer.get()) / f64::from(base.denom.get())
}

pub(crate) fn describe(
    mut body: BodyReader,
    found: (Container, u64),
    kind: Kind,
) -> Result<Description, Rejection> {
    let bad = |problem: &dyn std::fmt::Display| {
        Rejection::because(Reason::BadMedia, format!("cannot read {}: {problem}", found.0.name()))
    };
    let damaged = |error: Error| match error {
        Error::IoError(cause) if cause.kind() == io::ErrorKind::UnexpectedEof => bad(&CUT_SHORT),
        error => bad(&error),
    };
    let length = Length::of(found.0, &mut body).map_err(Rejection::local)?;
    if length == Length::CutShort {
        return Err(bad(&CUT_SHORT));
    }
    let wrong_kind = |problem| Err(Rejection::because(Reason::WrongKind, problem));
    if matches!(found.0, Container::Mp4 | Container::QuickTime) {
        match (kind, mp4::video(body.clone()).map_err(|error| bad(&error))?) {
            (Kind::Video, Some(video)) if video.seconds > 0.0 => return Ok(video),
            (Kind::Video, Some(_)) => return Err(bad(&"it has no frames")),
            (Kind::Video, None) => return wrong_kind(NO_VIDEO),
            (_, Some(_)) => return wrong_kind(IS_VIDEO),
            _ => {}
        }
    }
    let mut reader = open(body, found).map_err(damaged)?;
    let track = match (
        kind,
        reader.default_track(TrackType::Video),
        reader.default_track(TrackType::Audio),
    ) {
        (Kind::Video, Some(track), _) | (Kind::Audio, None, Some(track)) => track.clone(),
        (Kind::Video, ..) => return wrong_kind(NO_VIDEO),
        (_, Some(_), _) => return wrong_kind(IS_VIDEO),
        _ => return wrong_kind("it has no audio track"),
    };
    let whole = reader.media_info();
    let declared = [(track.duration, track.time_base), (whole.duration, whole.time_base)];
    let declared = declared
        .into_iter()
        .find_map(|it| Some(seconds(it.0?.get(), it.1?)).filter(|it| *it > 0.0))
        .filter(|_| length != Length::Streamed);
    let seconds = match (length, declared) {
        (Length::Whole, Some(declared)) => declared,
        _ => match play(&mut *reader, &track, length).map_err(damaged)? {
            played if played == 0.0 || played + SLACK_SECONDS < declared.unwrap_or(0.0) => {
                return Err(bad(&CUT_SHORT));
            }
            played => played,
        },
    };
    let (codec, numbers) = match &track.codec_params {
        Some(CodecParameters::Video(it)) => (
            codecs::of_video(it.codec),
            vec![("width", it.width.map(u32::from)), ("height", it.height.map(u32::from))],
        ),
        Some(CodecParameters::Audio(it)) => {
            let channels = it.channels.as_ref().map(|all| all.count() as u32);
            (
                codecs::of_audio(it.codec),
                vec![("sample_rate", it.sample_rate), ("channels", channels)],
            )
        }
        _ => Default::default(),
    };
    // The columns hold no larger number.
    let numbers =
        numbers.into_iter().filter_map(|(name, it)| Some((name, it.filter(|it| *it < 1 << 31)?)));
    Ok(Description { seconds, codec, numbers: numbers.collect() })
}

/// Goes through all packets, and gives the seconds that those of `track` span.
fn play(reader: &mut dyn FormatReader, track: &Track, length: Length) -> Result<f64, Error> {
    let (mut span, mut fullest) = (None::<(i64, i64)>, 1);
    let is_wav = reader.format_info().format == FORMAT_ID_WAVE;
    loop {
        let packet = match reader.next_packet() {
            Ok(Some(packet)) => packet,
            Ok(None) => break,
            Err(Error::IoError(_)) if length == Length::Streamed => break,
            Err(error) => return Err(error),
        };
        if packet.track_id == track.id {
            // A WAV's last packet claims its full duration, however few bytes are left for it.
            fullest = fullest.max(packet.data.len() as u64);
            let share = if is_wav { packet.data.len() as u64 } else { fullest };
            let start = packet.pts.get().max(0);
            let end = packet
                .pts
                .get()
                .saturating_add_unsigned(packet.dur.get().saturating_mul(share) / fullest);
            span = Some(span.map_or((start, end), |span| (span.0.min(start), span.1.max(end))));
        }
    }
    Ok(span
        .zip(track.time_base)
        .map_or(0.0, |((start, end), base)| seconds((end - start).max(0) as u64, base)))
}
