//! The files of events that both sides read. `flink/EventSource.java` has the other decoder.
//!
//! A file is a row of frames, and all numbers are little-endian. A frame starts with three `u32`:
//! its number of events, and the bytes of its two parts. The first part holds each event's tag, its
//! numbers as `u64`, and the lengths of its strings as `u16`. The second holds those strings.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::thread;

use blobflow::prelude::*;
use nexmark::EventGenerator;
use nexmark::config::NexmarkConfig;

use crate::TASKS;
use crate::events::{Auction, Bid, Event, Person};

const SPLITS: u64 = 2;
/// Frames go to the splits in turn. At a multiple of 50, each split gets the same mix of events.
const FRAME_EVENTS: u64 = 250;
const BATCH_EVENTS: usize = 1000;
const HEADER_BYTES: usize = 12;
const BASE_TIME: u64 = 1_700_000_000_000;
const EVENTS_A_SECOND: usize = 10_000;

const PERSON: u8 = 0;
const AUCTION: u8 = 1;
const BID: u8 = 2;

fn path(folder: &Path, split: u64) -> PathBuf {
    folder.join(format!("{split}.events"))
}

/// Writes Nexmark's first `events` events into `folder`. They are the same each time.
pub fn generate(folder: &Path, events: u64) -> io::Result<()> {
    fs::create_dir_all(folder)?;
    thread::scope(|scope| {
        let start = |split| scope.spawn(move || write_split(folder, split, events));
        let writers: Vec<_> = (0..SPLITS).map(start).collect();
        writers.into_iter().try_for_each(|writer| writer.join().expect("a writer has panicked"))
    })
}

fn write_split(folder: &Path, split: u64, events: u64) -> io::Result<()> {
    let generator = EventGenerator::new(NexmarkConfig {
        base_time: BASE_TIME,
        first_rate: EVENTS_A_SECOND,
        next_rate: EVENTS_A_SECOND,
        ..NexmarkConfig::default()
    });
    let mut file = BufWriter::new(File::create(path(folder, split))?);
    for first in (split * FRAME_EVENTS..events).step_by((SPLITS * FRAME_EVENTS) as usize) {
        let count = FRAME_EVENTS.min(events - first) as usize;
        let mut frame = Encoder::default();
        generator.clone().with_offset(first).take(count).for_each(|event| frame.event(event));
        for number in [count, frame.fixed.len(), frame.text.len()] {
            file.write_all(&(number as u32).to_le_bytes())?;
        }
        file.write_all(&frame.fixed)?;
        file.write_all(frame.text.as_bytes())?;
    }
    file.flush()
}

#[derive(Default)]
struct Encoder {
    fixed: Vec<u8>,
    text: String,
}

impl Encoder {
    fn event(&mut self, event: nexmark::event::Event) {
        let time = event.timestamp() as usize;
        match event {
            nexmark::event::Event::Person(it) => self.put(
                PERSON,
                &[it.id, time],
                &[it.name, it.email_address, it.credit_card, it.city, it.state, it.extra],
            ),
            nexmark::event::Event::Auction(it) => {
                let expires = it.expires as usize;
                self.put(
                    AUCTION,
                    &[it.id, it.initial_bid, it.reserve, time, expires, it.seller, it.category],
                    &[it.item_name, it.description, it.extra],
                );
            }
            nexmark::event::Event::Bid(it) => self.put(
                BID,
                &[it.auction, it.bidder, it.price, time],
                &[it.channel, it.url, it.extra],
            ),
        }
    }

    fn put(&mut self, tag: u8, numbers: &[usize], strings: &[String]) {
        self.fixed.push(tag);
        self.fixed.extend(numbers.iter().flat_map(|&it| (it as u64).to_le_bytes()));
        self.fixed.extend(strings.iter().flat_map(|it| (it.len() as u16).to_le_bytes()));
        self.text.extend(strings.iter().map(String::as_str));
    }
}

/// The events in `folder`, each split in order of time.
pub fn read(job: &Job, folder: &Path) -> Stream<Event> {
    job.parallel_source("events", TASKS, || EventSource {
        folder: folder.to_owned(),
        splits: Vec::new(),
        buffer: Vec::new(),
    })
}

struct EventSource {
    folder: PathBuf,
    splits: Vec<OpenSplit>,
    buffer: Vec<u8>,
}

struct OpenSplit {
    number: u64,
    file: File,
    offset: u64,
    size: u64,
}

#[async_trait]
impl Source for EventSource {
    type Item = Event;
    /// The offset of each split's next frame.
    type Position = BTreeMap<u64, u64>;

    async fn open(
        &mut self,
        context: &TaskContext,
        position: Option<Self::Position>,
    ) -> Result<(), TaskError> {
        let offsets = position.unwrap_or_default();
        self.splits.clear();
        for number in (0..SPLITS).filter(|number| context.reads(number)) {
            let path = path(&self.folder, number);
            let file = File::open(&path)
                .map_err(|error| TaskError::failed(format!("{}: {error}", path.display())))?;
            let (offset, size) = (*offsets.get(&number).unwrap_or(&0), file.metadata()?.len());
            self.splits.push(OpenSplit { number, file, offset, size });
        }
        Ok(())
    }

    async fn next(&mut self) -> Result<Option<Vec<Event>>, TaskError> {
        // Taking the split that is furthest behind keeps their times close.
        let unfinished = self.splits.iter_mut().filter(|split| split.offset < split.size);
        let Some(split) = unfinished.min_by_key(|split| split.offset) else { return Ok(None) };
        // The files are in the page cache, so a read costs less than a hop to another thread.
        let mut events = Vec::with_capacity(BATCH_EVENTS);
        while events.len() < BATCH_EVENTS && split.offset < split.size {
            split.read_frame(&mut self.buffer, &mut events)?;
        }
        Ok(Some(events))
    }

    fn position(&self) -> Self::Position {
        self.splits.iter().map(|split| (split.number, split.offset)).collect()
    }
}

impl OpenSplit {
    fn read_frame(&mut self, buffer: &mut Vec<u8>, events: &mut Vec<Event>) -> io::Result<()> {
        let damaged = || io::Error::other(format!("split {} is damaged", self.number));
        let mut header = [0; HEADER_BYTES];
        self.file.read_exact_at(&mut header, self.offset)?;
        let [count, fixed_bytes, text_bytes] =
            [0, 1, 2].map(|at| u32::from_le_bytes(header.as_chunks().0[at]) as usize);
        let (start, bytes) = (self.offset + HEADER_BYTES as u64, fixed_bytes + text_bytes);
        if count > fixed_bytes || start + bytes as u64 > self.size {
            return Err(damaged());
        }
        buffer.resize(bytes, 0);
        self.file.read_exact_at(buffer, start)?;

        let (fixed, text) = buffer.split_at(fixed_bytes);
        let mut frame = Decoder { fixed, text: str::from_utf8(text).map_err(|_| damaged())? };
        for _ in 0..count {
            events.push(frame.event().ok_or_else(damaged)?);
        }
        self.offset = start + bytes as u64;
        Ok(())
    }
}

struct Decoder<'a> {
    fixed: &'a [u8],
    text: &'a str,
}

impl Decoder<'_> {
    fn event(&mut self) -> Option<Event> {
        Some(match self.bytes()? {
            [PERSON] => Event::Person(Person {
                id: self.number()?,
                time: self.number()?,
                name: self.string()?,
                email: self.string()?,
                credit_card: self.string()?,
                city: self.string()?,
                state: self.string()?,
                extra: self.string()?,
            }),
            [AUCTION] => Event::Auction(Auction {
                id: self.number()?,
                initial_bid: self.number()?,
                reserve: self.number()?,
                time: self.number()?,
                expires: self.number()?,
                seller: self.number()?,
                category: self.number()?,
                item: self.string()?,
                description: self.string()?,
                extra: self.string()?,
            }),
            [BID] => Event::Bid(Bid {
                auction: self.number()?,
                bidder: self.number()?,
                price: self.number()?,
                time: self.number()?,
                channel: self.string()?,
                url: self.string()?,
                extra: self.string()?,
            }),
            _ => return None,
        })
    }

    fn bytes<const N: usize>(&mut self) -> Option<[u8; N]> {
        let (bytes, rest) = self.fixed.split_first_chunk()?;
        self.fixed = rest;
        Some(*bytes)
    }

    fn number(&mut self) -> Option<u64> {
        self.bytes().map(u64::from_le_bytes)
    }

    #[inline(always)]
    fn string(&mut self) -> Option<String> {
        let length = u16::from_le_bytes(self.bytes()?);
        let (string, rest) = self.text.split_at_checked(length.into())?;
        self.text = rest;
        Some(string.to_owned())
    }
}
