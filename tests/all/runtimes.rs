//! The sink's fetches run on the process's own event loops. Users must not be able to tell.

use std::sync::{Arc, mpsc};
use std::time::Duration;

use async_trait::async_trait;
use blobflow::fetch::{ByteRange, ByteStream, Opener, StreamError};
use blobflow::prelude::*;
use blobflow::testing::Behaviour::{Held, Ok as Good};
use blobflow::testing::Origin;
use bytes::Bytes;
use tokio::runtime::Runtime;
use tokio::sync::watch;

use crate::support::{Feed, Scratch, batch, in_time, text};

#[test]
fn a_fetcher_keeps_its_connection_for_a_job_on_a_later_runtime() {
    let (origin, objects) = (Arc::new(Origin::start().unwrap()), [(Good, 100)]);
    let fetcher = Fetcher::builder().no_proxy().retries(0).build().unwrap();
    for _ in 0..2 {
        Runtime::new().unwrap().block_on(async {
            let scratch = Scratch::with_origin(origin.clone());
            let sink = scratch.sink().fetcher(fetcher.clone()).fetch("url", "blob");
            scratch.ingest(&[scratch.urls(&objects)], sink).await.unwrap();
            scratch.assert_whole(&objects).await;
        });
    }
    assert_eq!(origin.connections(), 1);
}

#[test]
fn fetches_end_with_the_runtime_of_a_job_whose_handle_lives_on() {
    let (scratch, runtime) = (Scratch::new(), Runtime::new().unwrap());
    let feed = Feed::of(&[scratch.urls(&[(Held, 100); 4])]);
    let _job = runtime.block_on(scratch.start(&feed, scratch.sink().fetch("url", "blob"), 2));
    runtime.block_on(in_time(scratch.origin.requested(4)));
    let (done, dropped) = mpsc::channel();
    std::thread::spawn(move || {
        drop(runtime);
        done.send(())
    });
    dropped.recv_timeout(Duration::from_secs(25)).expect("the runtime waits for the fetches");
}

/// Streams that never yield. It counts those that are open.
#[derive(Clone, Default)]
struct Silent(watch::Sender<usize>);

#[async_trait]
impl Opener for Silent {
    async fn open(
        &self,
        _: &str,
        _: Option<ByteRange>,
    ) -> Result<Box<dyn ByteStream>, StreamError> {
        self.0.send_modify(|open| *open += 1);
        Ok(Box::new(self.clone()))
    }
}

#[async_trait]
impl ByteStream for Silent {
    async fn chunk(&mut self) -> Result<Option<Bytes>, StreamError> {
        std::future::pending().await
    }

    async fn close(&mut self) -> Result<(), StreamError> {
        self.0.send_modify(|open| *open -= 1);
        Ok(())
    }
}

#[tokio::test]
async fn a_cancellation_closes_each_of_a_users_streams() {
    let (scratch, streams) = (Scratch::new(), Silent::default());
    let fetcher = scratch.fetcher().scheme("silent", streams.clone()).build().unwrap();
    let feed = Feed::of(&[batch([("url", text((0..40).map(|n| format!("silent://host/{n}"))))])]);
    let job = scratch.start(&feed, scratch.sink().fetcher(fetcher).fetch("url", "blob"), 1).await;
    in_time(streams.0.subscribe().wait_for(|open| *open == 40)).await.unwrap();
    job.cancel();
    assert_eq!(scratch.wait(job).await.unwrap(), Outcome::Cancelled);
    assert_eq!(*streams.0.borrow(), 0);
}
