//! Decompresses a body that the server compressed although we asked for `identity`.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use async_compression::tokio::bufread::{
    BrotliDecoder, DeflateDecoder, GzipDecoder, ZlibDecoder, ZstdDecoder,
};
use async_compression::zstd::DParameter;
use bytes::Bytes;
use futures::stream::{self, BoxStream};
use futures::{Stream, StreamExt, TryFutureExt};
use http::HeaderMap;
use http::header::{CONTENT_ENCODING, TRANSFER_ENCODING};
use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncRead, AsyncReadExt, BufReader};
use tokio_util::io::{ReaderStream, StreamReader};

use super::client::{Cut, Response};
use crate::base::{LinkError, Reason};
use crate::http::wire::items;

const MAX_CODINGS: usize = 3;
const PIECE: usize = 64 << 10;
/// HTTP allows zstd a window of 8 MiB (RFC 9659), which bounds the decoder's memory.
const ZSTD_WINDOW_LOG: u32 = 23;

type Buffered = Pin<Box<dyn AsyncBufRead + Send>>;

#[derive(Clone, Copy)]
pub(crate) enum Coding {
    Gzip,
    Deflate,
    Brotli,
    Zstd,
}

/// The codings in the order they were applied.
pub(crate) fn codings(
    headers: &HeaderMap,
    keep_content_encoding: bool,
) -> Result<Vec<Coding>, LinkError> {
    let undecodable = || LinkError::new(Reason::Body, "the content encoding is not supported");
    let content = items(headers, CONTENT_ENCODING).filter(|_| !keep_content_encoding);
    let mut codings = Vec::new();
    for name in content.chain(items(headers, TRANSFER_ENCODING)) {
        codings.push(match &*name.to_ascii_lowercase() {
            b"gzip" | b"x-gzip" => Coding::Gzip,
            b"deflate" => Coding::Deflate,
            b"br" => Coding::Brotli,
            b"zstd" => Coding::Zstd,
            b"compress" | b"x-compress" | b"dcb" | b"dcz" => return Err(undecodable()),
            // Servers put character sets and the like here, and browsers ignore them.
            _ => continue,
        });
    }
    if codings.len() > MAX_CODINGS { Err(undecodable()) } else { Ok(codings) }
}

/// A response's decoded bytes.
pub(crate) struct DecodedBody {
    source: Decoding,
    unbilled: u64,
}

enum Decoding {
    Plain(Response),
    Encoded(BoxStream<'static, io::Result<Bytes>>, Arc<Input>),
}

/// How far the decoders have read.
#[derive(Default)]
struct Input {
    received: AtomicU64,
    has_ended: AtomicBool,
}

/// Why a body gave no more bytes.
pub(crate) enum Broken {
    Cut(Cut),
    Corrupt(LinkError),
}

impl DecodedBody {
    pub fn new(response: Response, codings: Vec<Coding>) -> Self {
        if codings.is_empty() || response.length() == Some(0) {
            return Self { source: Decoding::Plain(response), unbilled: 0 };
        }
        let input = Arc::new(Input::default());
        let state = (response, input.clone());
        let chunks = stream::try_unfold(state, |(mut response, input)| async {
            let chunk = match response.chunk().await {
                // A compressed stream marks its own end, so the decoder will detect a cut.
                Err(cut) if cut.maybe_whole => None,
                chunk => chunk.map_err(io::Error::other)?,
            };
            input.has_ended.store(chunk.is_none(), Relaxed);
            input.received.fetch_add(chunk.as_ref().map_or(0, Bytes::len) as u64, Relaxed);
            io::Result::Ok(chunk.map(|chunk| (chunk, (response, input))))
        });
        // Choosing a decoder needs the first bytes, so it waits for the first read.
        let decoded = async move {
            let mut reader: Buffered = Box::pin(StreamReader::new(chunks.fuse()));
            for coding in codings.into_iter().rev() {
                reader = Box::pin(BufReader::with_capacity(PIECE, decoder(coding, reader).await?));
            }
            Ok(ReaderStream::with_capacity(reader, PIECE))
        };
        Self { source: Decoding::Encoded(decoded.try_flatten_stream().boxed(), input), unbilled: 0 }
    }

    pub async fn chunk(&mut self) -> Result<Option<Bytes>, Broken> {
        match &mut self.source {
            Decoding::Plain(response) => {
                let chunk = response.chunk().await.map_err(Broken::Cut)?;
                self.unbilled += chunk.as_ref().map_or(0, Bytes::len) as u64;
                Ok(chunk)
            }
            Decoding::Encoded(decoded, input) => {
                let chunk = decoded.next().await.transpose();
                self.unbilled += input.received.swap(0, Relaxed);
                chunk.map_err(|error| broken(error, input.has_ended.load(Relaxed)))
            }
        }
    }

    /// See [`Response::is_overlong`]. A compressed stream marks its own end.
    pub fn is_overlong(&mut self) -> bool {
        let Decoding::Plain(response) = &mut self.source else { return false };
        response.is_overlong()
    }

    /// The bytes that crossed the network since the last call.
    pub fn take_received(&mut self) -> u64 {
        std::mem::take(&mut self.unbilled)
    }
}

async fn decoder(
    coding: Coding,
    mut input: Buffered,
) -> io::Result<Pin<Box<dyn AsyncRead + Send>>> {
    Ok(match coding {
        Coding::Gzip => Box::pin(StreamReader::new(gzip_members(input).fuse())),
        // Servers send "deflate" with and without the zlib wrapper, and browsers take both.
        Coding::Deflate => match input.fill_buf().await?.first() {
            Some(first) if first & 0x8f == 0x08 => Box::pin(ZlibDecoder::new(input)),
            _ => Box::pin(DeflateDecoder::new(input)),
        },
        Coding::Brotli => Box::pin(BrotliDecoder::new(input)),
        Coding::Zstd => {
            let window = [DParameter::window_log_max(ZSTD_WINDOW_LOG)];
            let mut decoder = ZstdDecoder::with_params(input, &window);
            decoder.multiple_members(true);
            Box::pin(decoder)
        }
    })
}

/// Decodes one gzip member after another, and ignores anything else that follows a whole member.
fn gzip_members(input: Buffered) -> impl Stream<Item = io::Result<Bytes>> + Send {
    stream::try_unfold(GzipDecoder::new(input), |mut member| async move {
        let mut piece = Vec::with_capacity(PIECE);
        while member.read_buf(&mut piece).await? == 0 {
            let mut input = member.into_inner();
            if !matches!(input.fill_buf().await?, [0x1f] | [0x1f, 0x8b, ..]) {
                return Ok(None);
            }
            member = GzipDecoder::new(input);
        }
        Ok(Some((piece.into(), member)))
    })
}

/// A decoder that fails once its input has ended was short of bytes, whatever its error says.
fn broken(error: io::Error, input_has_ended: bool) -> Broken {
    let error = match error.downcast::<Cut>() {
        Ok(cut) => return Broken::Cut(cut),
        Err(error) => error,
    };
    let undecodable = LinkError::new(Reason::Body, format!("cannot decode the body: {error}"));
    match input_has_ended || error.kind() == io::ErrorKind::UnexpectedEof {
        true => Broken::Cut(undecodable.into()),
        false => Broken::Corrupt(undecodable),
    }
}
