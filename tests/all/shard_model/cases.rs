//! The interleavings that matter most, which a seed meets only by chance.

use std::fs;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use blobflow::download::Download;
use blobflow::export::{OutputFormat, ShardSink};
use blobflow::prelude::*;
use blobflow::testing::Behaviour::Ok as Good;
use blobflow::testing::FailPoints;

use super::script::{Fate, Script};
use super::world::{Place, Rig, Task, World};
use crate::download::{self, files_of, names_in};
use crate::s3::mock::{Act, Mock, Response};
use crate::support::Scratch;

const HURRIED: Task =
    Task { retries: false, skips_existing: false, tasks: 1, is_hurried: true, stops_at: None };
const RETRY: Task = Task { retries: true, ..HURRIED };

/// Pauses a run at the `nth` such event, and wakes it when `meanwhile` is done.
async fn paused(
    world: &World,
    point: &'static str,
    nth: usize,
    meanwhile: impl Future<Output = ()>,
) {
    let old = Script::new(point, nth, Fate::Pause { is_whole: true });
    let run = world.spawn(HURRIED, &old);
    assert!(old.is_struck_before_its_end().await, "{point}");
    old.wake_after(meanwhile).await;
    run.await.unwrap().ok();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_run_that_stalls_at_its_start_spares_the_drafts_of_the_next() {
    let world = World::new(Rig::new().await, Place::Bucket, OutputFormat::WebDataset);
    world.offer(8);
    // The sink looks for its next shard, and then lists the folder.
    paused(&world, "HEAD out/shard-000000.tar", 0, async {
        world.run(Task { stops_at: Some(2), ..HURRIED }).await.unwrap();
    })
    .await;
    world.run(HURRIED).await.unwrap();
    world.assert_complete(8, false);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_late_write_undoes_neither_a_retry_nor_later_rows() {
    let rig = Rig::new().await;
    for point in ["PUT out/__index__/shard-", "PUT out/__index__/skipped-", "PUT out/metadata"] {
        let world = World::new(rig.clone(), Place::Bucket, OutputFormat::Files);
        let is_skipped = point.contains("skipped");
        world.offer(if is_skipped { 1 } else { 3 });
        if is_skipped {
            world.run(HURRIED).await.unwrap();
            world.offer(2);
        }
        paused(&world, point, 0, async {
            world.offer(4);
            world.revive();
            world.run(RETRY).await.unwrap();
        })
        .await;
        world.assert_complete(4, true);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_run_survives_the_old_one_publishing_the_draft_that_it_reads() {
    let world = World::new(Rig::new().await, Place::Bucket, OutputFormat::WebDataset);
    world.offer(3);
    let old = Script::new("export.rename", 0, Fate::Pause { is_whole: true });
    let _run = world.spawn(HURRIED, &old);
    assert!(old.is_struck_before_its_end().await);
    let new = Script::new("GET out/.blobflow-draft-", 0, Fate::Wake(old.clone()));
    world.spawn(HURRIED, &new).await.unwrap().unwrap();
    assert!(old.is_awake());
    world.assert_complete(3, false);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_retry_covers_the_unfinished_shard_and_leaves_it_open() {
    let rig = Rig::new().await;
    for place in [Place::Folder, Place::Bucket] {
        let world = World::new(rig.clone(), place, OutputFormat::WebDataset);
        world.offer(7);
        world.run(Task { stops_at: Some(2), ..HURRIED }).await.unwrap();
        world.revive();
        world.run(RETRY).await.unwrap();
        world.assert_complete(7, true);
        assert_eq!(names_in(&world.output(), ".tar").len(), 2);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_paused_process_undoes_no_rule_of_a_sibling() {
    let (scratch, mock) = (Scratch::new(), Mock::start(|_| Act::Serve));
    scratch.url_list(&[(Good, 9); 4]);
    for out in [scratch.path("local"), "s3://lake/remote".into()] {
        let name = out.file_name().unwrap().to_str().unwrap();
        let start = async |index, fetcher: blobflow::fetch::FetcherBuilder, faults| {
            let sink = ShardSink::with_storage(&out, &storage_of(&mock)).unwrap();
            let lists = Files::new(scratch.path("urls.csv"));
            let download = Download::new(lists, fetcher.build().unwrap(), sink).shard(index, 2);
            let job = Job::builder(scratch.path(&format!("{name}-{index}"))).name("job");
            download.start(job.fail_points(faults).build()).await.unwrap()
        };
        // The first write creates the file, and the second adds the verdict on the hosts.
        let nth = usize::from(name == "remote");
        let (script, faults) =
            (Script::new("", nth, Fate::Pause { is_whole: true }), FailPoints::default());
        let pause = script.clone();
        faults.on("download.record", move || {
            assert!(pause.meet(""));
            Ok(())
        });
        let first = start(0, scratch.fetcher(), faults).await;
        assert!(script.is_struck_before_its_end().await);
        start(1, scratch.fetcher().max_size(777), FailPoints::default())
            .await
            .wait()
            .await
            .unwrap();
        script.wake();
        first.wait().await.unwrap();
        mock.download(&scratch);
        let rules = fs::read_to_string(scratch.path(name).join(".blobflow-rules.json")).unwrap();
        assert!(rules.contains("\"777\""), "{name}: {rules}");
    }
}

fn storage_of(mock: &Mock) -> Storage {
    let storage = Storage::default().option("endpoint", &mock.endpoint).option("region", "r");
    storage.option("access_key_id", "a").option("secret_access_key", "s")
}

#[tokio::test(flavor = "multi_thread")]
async fn a_store_without_conditional_writes_still_takes_a_download() {
    for (status, code, header) in
        [(501, "NotImplemented", "if-none-match"), (412, "PreconditionFailed", "if-match")]
    {
        let (scratch, was_refused) = (Scratch::new(), Arc::new(AtomicBool::new(false)));
        let refused = was_refused.clone();
        let mock = Mock::start(move |request| match request.header(header) {
            "" => Act::Serve,
            _ => (refused.store(true, SeqCst), Act::Answer(Response::error(status, code, ""))).1,
        });
        let lists = Files::new(scratch.url_list(&[(Good, 9); 2]));
        let sink = ShardSink::with_storage("s3://lake/out", &storage_of(&mock)).unwrap();
        let download = Download::new(lists, scratch.fetcher().build().unwrap(), sink);
        scratch.wait(download.start(scratch.job().build()).await.unwrap()).await.unwrap();
        mock.download(&scratch);
        assert_eq!(files_of(&scratch.path("out/shard-000000.tar")).len(), 4);
        assert!(was_refused.load(SeqCst));
    }
}

#[tokio::test]
async fn a_shard_that_is_gone_is_named_and_the_download_goes_on() {
    let scratch = Scratch::new();
    scratch.url_list(&[(Good, 9); 2]);
    download::run(&scratch, "urls.csv --output out", 0).await;
    fs::remove_file(scratch.path("out/shard-000000.tar")).unwrap();
    scratch.url_list(&[(Good, 9); 3]);
    let log = download::run(&scratch, "urls.csv --output out", 0).await.1;
    assert!(log.contains("out/shard-000000.tar is gone"), "{log}");
    assert_eq!(names_in(&scratch.path("out"), ".tar"), ["shard-000001.tar"]);
}
