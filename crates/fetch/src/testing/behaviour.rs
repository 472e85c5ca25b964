//! The ways in which the origin serves an object.

use std::io::{self, Write};
use std::thread::sleep;
use std::time::Duration;

use flate2::{Compression, write::GzEncoder};

use super::body;
use super::exchange::{Exchange, hang_up};

/// The result that a correct client gets from a [`Behaviour`], given retries and a timeout.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Expected {
    /// The whole object.
    Whole,
    /// The whole object or a fetch failure, and never anything else.
    WholeOrFailed,
    /// A fetch failure.
    Failed,
    /// A missing object.
    Missing,
}

macro_rules! behaviours {
    ($($(#[$doc:meta])* $variant:ident = $name:literal => $expected:ident,)*) => {
        /// How the origin serves an object. "Once" means at the first request for each URL.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum Behaviour {
            $($(#[$doc])* $variant,)*
        }

        impl Behaviour {
            /// Every behaviour.
            pub const ALL: &'static [Behaviour] = &[$(Behaviour::$variant,)*];

            /// The first segment of its URLs' paths.
            pub fn name(self) -> &'static str {
                match self {
                    $(Behaviour::$variant => $name,)*
                }
            }

            /// What a correct client ends with, for an object of a kilobyte or more.
            pub fn expected(self) -> Expected {
                match self {
                    $(Behaviour::$variant => Expected::$expected,)*
                }
            }
        }
    };
}

behaviours! {
    /// Serves the object, and ignores `Range`.
    Ok = "ok" => Whole,
    /// Serves the object with a strong ETag, and honours `Range`.
    Ranged = "ranged" => Whole,
    /// Answers after 50 ms.
    Slow = "slow" => Whole,
    /// Uses chunked framing.
    Chunked = "chunked" => Whole,
    /// Declares no length, and closes at the end.
    UntilClose = "until-close" => Whole,
    /// Compresses without being asked.
    Gzipped = "gzipped" => Whole,
    /// Redirects to the object.
    Redirect = "redirect" => Whole,
    /// Answers 429 with `Retry-After: 1`, once.
    BusyOnce = "busy-once" => Whole,
    /// Answers 503, once.
    DownOnce = "down-once" => Whole,
    /// Resets the connection after 100 bytes, once.
    ResetOnce = "reset-once" => Whole,
    /// Breaks off every full response midway ("cuts" it), and serves ranges under its strong ETag.
    CutStrongEtag = "cut-strong-etag" => Whole,
    /// Cuts the body, once.
    CutOnce = "cut-once" => Whole,
    /// Cuts once under a weak ETag, and serves ranges from other bytes.
    CutWeakEtag = "cut-weak-etag" => Whole,
    /// Cuts an older version, then serves the object.
    CutThenChanged = "cut-then-changed" => WholeOrFailed,
    /// Cuts once, and starts ranges seven bytes early.
    CutWrongRange = "cut-wrong-range" => WholeOrFailed,
    /// Cuts every body.
    CutAlways = "cut-always" => Failed,
    /// Cuts every body between two chunks.
    CutChunked = "cut-chunked" => Failed,
    /// Answers a plain request with 206 and half the object.
    UnaskedPartial = "unasked-partial" => Failed,
    /// Redirects to itself.
    RedirectLoop = "redirect-loop" => Failed,
    /// Answers 400.
    BadRequest = "bad-request" => Failed,
    /// Answers 403.
    Forbidden = "forbidden" => Failed,
    /// Answers 503.
    Down = "down" => Failed,
    /// Stalls before the headers, and hangs up when released.
    StallHeaders = "stall-headers" => Failed,
    /// Stalls in mid-body, and hangs up when released.
    StallBody = "stall-body" => Failed,
    /// Sends a byte every 200 ms, and never the last.
    Drip = "drip" => Failed,
    /// Stalls after two thirds, and sends the rest when released.
    Held = "held" => Whole,
    /// Answers 404.
    NotFound = "not-found" => Missing,
    /// Redirects to a 404.
    RedirectNotFound = "redirect-not-found" => Missing,
}

const STRONG: &[&str] = &["ETag: \"v1\""];
const WEAK: &[&str] = &["ETag: W/\"v1\""];

/// Serves `/BEHAVIOUR/SIZE/NAME`.
pub(super) fn serve(exchange: &mut Exchange<'_>) -> io::Result<()> {
    let path = exchange.path.split('?').next().unwrap_or_default().to_owned();
    if let ["", kind, size, name] = path.splitn(4, '/').collect::<Vec<_>>()[..]
        && let Some(behaviour) = Behaviour::ALL.iter().find(|known| known.name() == kind)
        && let Ok(size) = size.parse()
    {
        let name = percent_encoding::percent_decode_str(name).decode_utf8_lossy();
        return behaviour.serve(exchange, &name, size);
    }
    exchange.reply(404, b"no such behaviour", &[])
}

impl Behaviour {
    fn serve(self, x: &mut Exchange<'_>, name: &str, size: u64) -> io::Result<()> {
        let (first, range) = (x.attempt == 1, x.range(size));
        let redirect = |x: &mut Exchange<'_>, status, to: Behaviour| {
            let path = x.path.replacen(self.name(), to.name(), 1);
            x.reply(status, b"moved", &[&format!("Location: {path}")])
        };
        match (self, range) {
            (Self::Ranged, Some(range)) => x.partial(name, range, size, STRONG),
            (Self::Ranged, None) => x.whole(name, size, STRONG),
            (Self::Slow, _) => {
                sleep(Duration::from_millis(50));
                x.whole(name, size, &[])
            }
            (Self::Chunked, _) => x.chunks(name, size).and_then(|()| x.send(b"0\r\n\r\n")),
            (Self::UntilClose, _) => {
                x.head(200, &["Connection: close"])?;
                x.stream(name, 0..size).and(hang_up())
            }
            (Self::Gzipped, _) => {
                let mut encoder = GzEncoder::new(Vec::new(), Compression::none());
                encoder.write_all(&body::slice(name, 0..size))?;
                x.reply(200, &encoder.finish()?, &["Content-Encoding: gzip"])
            }
            (Self::Redirect, _) => redirect(x, 302, Self::Ok),
            (Self::RedirectLoop, _) => redirect(x, 302, self),
            (Self::RedirectNotFound, _) => redirect(x, 301, Self::NotFound),
            (Self::BusyOnce, _) if first => x.reply(429, b"busy", &["Retry-After: 1"]),
            (Self::DownOnce, _) if first => x.reply(503, b"down", &[]),
            (Self::ResetOnce, _) if first => {
                socket2::SockRef::from(x.socket).set_linger(Some(Duration::ZERO))?;
                x.promise(200, size, &[])?;
                x.stream(name, 0..size.min(100)).and(hang_up())
            }
            (Self::CutStrongEtag, Some(range)) if x.header("if-range") == Some("\"v1\"") => {
                x.partial(name, range, size, STRONG)
            }
            (Self::CutStrongEtag, _) => x.cut(name, size, STRONG),
            (Self::CutOnce, _) if first => x.cut(name, size, &[]),
            (Self::CutWeakEtag, Some(range)) => x.partial("other", range, size, WEAK),
            (Self::CutWeakEtag, None) if first => x.cut(name, size, WEAK),
            (Self::CutWeakEtag, None) => x.whole(name, size, WEAK),
            (Self::CutThenChanged, _) if first => x.cut("older", size, &[]),
            (Self::CutWrongRange, Some(range)) => {
                x.partial(name, range.start.saturating_sub(7)..range.end, size, STRONG)
            }
            (Self::CutWrongRange, None) if first => x.cut(name, size, STRONG),
            (Self::CutWrongRange, None) => x.whole(name, size, STRONG),
            (Self::CutAlways, _) => x.cut(name, size, &[]),
            (Self::CutChunked, _) => x.chunks(name, size / 2).and(hang_up()),
            (Self::UnaskedPartial, _) => x.partial(name, 0..size / 2, size, &[]),
            (Self::BadRequest, _) => x.reply(400, b"bad request", &[]),
            (Self::Forbidden, _) => x.reply(403, b"forbidden", &[]),
            (Self::NotFound, _) => x.reply(404, b"not found", &[]),
            (Self::Down, _) => x.reply(503, b"down", &[]),
            (Self::StallHeaders, _) => {
                x.stall();
                hang_up()
            }
            (Self::StallBody, _) => {
                x.promise(200, size, &[])?;
                x.stream(name, 0..size / 2)?;
                x.stall();
                hang_up()
            }
            (Self::Drip, _) => {
                x.promise(200, size, &[])?;
                for at in 0..size.saturating_sub(1).min(600) {
                    x.stream(name, at..at + 1)?;
                    sleep(Duration::from_millis(200));
                }
                hang_up()
            }
            (Self::Held, _) => {
                x.promise(200, size, &[])?;
                x.stream(name, 0..size * 2 / 3)?;
                x.stall();
                x.stream(name, size * 2 / 3..size)
            }
            (
                Self::Ok
                | Self::BusyOnce
                | Self::DownOnce
                | Self::ResetOnce
                | Self::CutOnce
                | Self::CutThenChanged,
                _,
            ) => x.whole(name, size, &[]),
        }
    }
}
