//! Descriptors, local files and users' streams.

use std::fs;
use std::os::unix::fs::symlink;

use async_trait::async_trait;
use bytes::Bytes;

use super::*;

#[tokio::test]
async fn a_descriptor_gets_its_range_from_any_server_or_file() {
    const SIZE: u64 = 900_000;
    let (origin, dir, body) =
        (Origin::start().unwrap(), TempDir::new().unwrap(), Origin::body("a", SIZE));
    let rig = Rig::new(quick().allow_files(dir.path()));
    let path = dir.path().join("a b");
    fs::write(&path, &body).unwrap();
    let kinds = [Behaviour::Ranged, Behaviour::Ok, Behaviour::Chunked, Behaviour::Gzipped];
    let mut uris: Vec<_> = kinds.map(|kind| origin.url(kind, SIZE, "a")).into();
    uris.extend([path.display().to_string(), url::Url::from_file_path(&path).unwrap().into()]);
    for uri in &uris {
        for (offset, length) in [
            (0, Some(10)),
            (7, Some(400_000)),
            (500_000, None),
            (0, None),
            (SIZE, None),
            (9, Some(0)),
        ] {
            let end = length.map_or(SIZE, |length| offset + length);
            assert_body(rig.part(uri, offset, length).await, &body[offset as usize..end as usize]);
        }
        assert_null(rig.part(uri, SIZE - 5, Some(6)).await, Reason::Body);
        assert_null(rig.part(uri, SIZE + 1, None).await, Reason::Body);
        assert_null(rig.part(uri, i64::MAX as u64, Some(9)).await, Reason::Body);
    }
    rig.assert_clean();
}

#[tokio::test]
async fn a_cut_range_resumes_inside_the_descriptor() {
    let (origin, url) = scripted(|x| {
        let range = x.range(9000).unwrap();
        let capped = range.start..range.end.min(range.start + 1000);
        x.partial("a", capped, 9000, &["ETag: \"v1\""])
    });
    let fetched = Rig::new(quick()).part(&url, 100, Some(2500)).await;
    assert_body(fetched, &Origin::body_range("a", 100..2600));
    assert_eq!(origin.body_bytes(), 2500);
}

#[tokio::test]
async fn consecutive_descriptors_share_an_open_file_until_one_fails() {
    let dir = TempDir::new().unwrap();
    let (rig, path) = (Rig::new(quick().allow_files(dir.path())), dir.path().join("a"));
    let uri = path.to_str().unwrap();
    fs::write(&path, "old bytes").unwrap();
    assert_body(rig.part(uri, 4, None).await, b"bytes");
    fs::remove_file(&path).unwrap();
    fs::write(&path, "new bytes").unwrap();
    assert_body(rig.part(uri, 0, Some(3)).await, b"old");
    assert_null(rig.part(uri, 0, Some(99)).await, Reason::Body);
    assert_body(rig.part(uri, 0, Some(3)).await, b"new");

    rig.faults.fail_nth("source.close", 1);
    assert_local(rig.get(uri).await, "close the source");
}

#[tokio::test]
async fn files_are_read_only_under_an_allowed_folder() {
    let root = TempDir::new().unwrap();
    let at = |name: &str| root.path().join(name).display().to_string();
    for dir in ["open", "open-not"] {
        fs::create_dir(at(dir)).unwrap();
        fs::write(at(&format!("{dir}/a")), dir).unwrap();
    }
    symlink(at("open-not"), at("open/out")).unwrap();
    symlink(at("open/a"), at("open/in")).unwrap();
    assert!(std::process::Command::new("mkfifo").arg(at("open/pipe")).status().unwrap().success());

    assert_null(Rig::new(quick()).get(&at("open/a")).await, Reason::Refused);
    let rig = Rig::new(quick().allow_files(at("open")));
    assert_body(rig.get(&at("open/in")).await, b"open");
    assert_null(rig.get(&at("open/none/a")).await, Reason::NotFound);
    for name in ["open-not/a", "open/../open-not/a", "open/out/a", "open/out/none", "none"] {
        assert_null(rig.get(&at(name)).await, Reason::Refused);
    }
    for name in ["open", "open/pipe"] {
        assert_null(rig.get(&at(name)).await, Reason::Unreadable);
    }
    let location = format!("Location: file://{}", at("open/a"));
    let (_origin, url) = scripted(move |x| x.reply(302, b"", &[&location]));
    assert_null(rig.get(&url).await, Reason::Refused);
}

/// Serves `own:SIZE/ENDING/CLOSING`, and counts its closes.
#[derive(Clone, Default)]
struct Own(Arc<AtomicU64>);

struct OwnStream {
    bytes: Option<Bytes>,
    size: u64,
    ending: String,
    closing: String,
    closes: Arc<AtomicU64>,
}

async fn act(word: &str) -> Result<(), StreamError> {
    match word {
        "missing" => Err(StreamError::Missing),
        "failed" => Err(StreamError::Failed("lost own://a/b?secret today".into())),
        "interrupted" => Err(io::Error::from(io::ErrorKind::Interrupted).into()),
        "local" => Err(StreamError::Local("no scratch space".into())),
        "hang" => std::future::pending().await,
        _ => Ok(()),
    }
}

#[async_trait]
impl Opener for Own {
    async fn open(
        &self,
        uri: &str,
        range: Option<ByteRange>,
    ) -> Result<Box<dyn ByteStream>, StreamError> {
        let parts: Vec<_> = uri.split([':', '/']).map(String::from).collect();
        act(&parts[1]).await?;
        let size = parts[1].parse().unwrap();
        let bytes = Origin::body_range("a", range.map_or(0, |range| range.offset)..size);
        let (ending, closing) = (parts[2].clone(), parts[3].clone());
        Ok(Box::new(OwnStream {
            bytes: Some(bytes.into()),
            size,
            ending,
            closing,
            closes: self.0.clone(),
        }))
    }
}

#[async_trait]
impl ByteStream for OwnStream {
    fn declared_length(&self) -> Option<u64> {
        match self.ending.as_str() {
            "short" => Some(self.size + 1),
            "long" => Some(self.size - 1),
            _ => None,
        }
    }

    async fn chunk(&mut self) -> Result<Option<Bytes>, StreamError> {
        match self.bytes.take() {
            None => act(&self.ending).await.map(|()| None),
            bytes => Ok(bytes),
        }
    }

    async fn close(&mut self) -> Result<(), StreamError> {
        self.closes.fetch_add(1, SeqCst);
        act(&self.closing).await
    }
}

fn with_own_streams() -> (Rig, Arc<AtomicU64>) {
    let own = Own::default();
    (Rig::new(quick().scheme("own", own.clone())), own.0)
}

#[tokio::test]
async fn a_users_stream_classes_its_own_failures_and_is_always_closed() {
    for size in SIZES {
        let (rig, closes) = with_own_streams();
        let get = async |script: &str| rig.get(&format!("own:{size}/{script}")).await;
        assert_body(get("ok/ok").await, &Origin::body("a", size));
        assert_null(rig.get("own:missing").await, Reason::NotFound);
        let message = assert_null(get("failed/ok").await, Reason::Unreadable);
        assert_eq!(message, "unreadable: lost own://a/b today");
        assert_null(get("short/ok").await, Reason::Body);
        assert_null(get("long/ok").await, Reason::Body);
        assert_local(get("local/ok").await, "no scratch space");
        assert_local(get("ok/failed").await, "close the source");
        assert_local(get("failed/missing").await, "close the source");
        let uri = format!("own:{size}/ok/ok");
        assert_body(rig.part(&uri, 9, Some(size - 9)).await, &Origin::body_range("a", 9..size));
        assert_null(rig.part(&uri, 9, Some(size)).await, Reason::Body);
        assert_eq!(closes.load(SeqCst), 9);
        rig.assert_clean();
    }
}

#[tokio::test]
async fn a_users_stream_is_staged_even_when_streaming_directly() {
    for size in SIZES {
        let (rig, _) = with_own_streams();
        let (outcome, sent) = rig.direct(&format!("own:{size}/ok/ok")).await;
        assert!(matches!(outcome, Ok(Outcome::Body(len)) if len == size));
        assert!(sent == Origin::body("a", size));
        let (outcome, sent) = rig.direct(&format!("own:{size}/failed/ok")).await;
        assert_null(outcome, Reason::Unreadable);
        assert!(sent.is_empty());
        rig.assert_clean();
    }
}

#[tokio::test]
async fn an_interrupt_fires_the_token_and_stays_a_cancellation() {
    for script in ["interrupted/ok", "interrupted/local", "interrupted/hang", "ok/interrupted"] {
        for size in SIZES {
            let (rig, closes) = with_own_streams();
            let fetched = rig.get(&format!("own:{size}/{script}")).await;
            assert!(matches!(fetched, Err(TaskError::Cancelled)), "{}", summary(&fetched));
            assert!(rig.context.token().is_cancelled());
            assert_eq!((closes.load(SeqCst), rig.count("total")), (1, 0));
            until(|| rig.spill_files() == 0).await;
            rig.assert_clean();
        }
    }
}

#[tokio::test]
async fn a_hanging_stream_is_closed_after_a_cancellation_or_a_timeout() {
    let (rig, closes) = with_own_streams();
    let cancel = until(|| rig.fetcher.0.budget.used() > 0).map(|()| rig.context.token().cancel());
    let (fetched, ()) = tokio::join!(rig.get("own:9/hang/local"), cancel);
    assert!(matches!(fetched, Err(TaskError::Cancelled)), "{}", summary(&fetched));

    let own = Own(closes.clone());
    let rig = Rig::new(quick().scheme("own", own).idle_timeout(Duration::from_millis(20)));
    assert_null(rig.get("own:9/hang/ok").await, Reason::Timeout);
    assert_eq!(closes.load(SeqCst), 2);
}
