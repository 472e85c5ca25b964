//! A topic's partitions, dealt to several jobs.

use std::collections::BTreeSet;

use blobflow::kafka::KafkaError;
use blobflow::runtime::{JobState, Source};
use blobflow::testing::Behaviour;

use super::command::{self, SIZE, address, ingest};
use super::{Runs, append, group, offsets_of, topic};
use crate::support::{Scratch, eventually, files_in};

#[tokio::test(flavor = "multi_thread")]
async fn each_shard_reads_its_partitions_once_and_keeps_all_its_tasks_busy() {
    let (topic, shards) = (topic(5), [Runs::new(), Runs::new()]);
    for (round, tasks) in [(0, 3), (1, 1), (2, 2)] {
        (0..5).for_each(|at| append(&topic, at as i32, round * 10 + at..round * 10 + at + 1));
        for (index, runs) in shards.iter().enumerate() {
            runs.finish(&topic.kafka().shard(index, 2), tasks).await;
        }
    }
    shards[0].assert_read([0, 2, 4, 10, 12, 14, 20, 22, 24]);
    shards[1].assert_read([1, 3, 11, 13, 21, 23]);
    assert_eq!(offsets_of(&group(&topic, super::GROUP), 5), [Some(3); 5]);

    type Position = <blobflow::kafka::KafkaSource<()> as Source>::Position;
    let state = JobState::read(shards[0].scratch.path("state")).unwrap().unwrap();
    let tasks: Vec<Position> = state.saved("kafka").all().unwrap();
    let busy = |task: &Position| task.values().filter(|it| it.offset() > 0).count();
    assert_eq!(BTreeSet::from_iter(tasks.iter().map(busy)), [1, 2].into());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_job_refuses_another_share_even_if_its_own_was_empty() {
    let topic = topic(2);
    append(&topic, 0, 0..1);
    append(&topic, 1, 1..2);
    for (was, now) in [((0, 2), (0, 3)), ((0, 2), (1, 2)), ((0, 1), (0, 2)), ((2, 3), (0, 1))] {
        let runs = Runs::new();
        runs.finish(&topic.kafka().shard(was.0, was.1), 2).await;
        let error = runs.refusal(&topic.kafka().shard(now.0, now.1)).await.to_string();
        assert!(error.contains(&format!("set `Kafka::shard` to {}/{}", was.0, was.1)), "{error}");
    }
    let error = Runs::new().refusal(&topic.kafka().shard(0, 0)).await;
    assert!(matches!(error, KafkaError::Setting { .. }), "{error}");
}

#[tokio::test(flavor = "multi_thread")]
async fn the_commands_shards_fill_one_table_through_kills_and_keep_their_number() {
    let (scratch, topic) = (Scratch::new(), topic(3));
    let (address, shards) = (address(&topic), ["--shard=0/2", "--shard=1/2"]);
    for round in 0..2 {
        for at in 0..3 {
            let first = round * 60 + at * 20;
            command::append(&scratch, &topic, at as i32, first..first + 20);
        }
        let snapshots = || files_in(scratch.in_table("snapshot")).len();
        let before = snapshots();
        let children = shards.map(|shard| {
            scratch
                .command(&["ingest", &address, "--checkpoint-interval=20ms", shard])
                .spawn()
                .unwrap()
        });
        eventually(|| snapshots() > before).await;
        for mut child in children {
            child.kill().unwrap();
            child.wait().unwrap();
        }
    }
    for shard in shards {
        ingest(&scratch, &topic, &[shard], 0).await;
    }
    for flags in [&["--shard=0/3"][..], &["--shard=2/3"], &[]] {
        let (_, log) = ingest(&scratch, &topic, flags, 1).await;
        assert!(log.contains("started with 2 shard(s)"), "{log}");
    }
    scratch.assert_whole(&[(Behaviour::Ok, SIZE); 120]).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn the_command_refuses_shards_that_would_repeat_or_reorder_rows() {
    let (scratch, topic) = (Scratch::new(), topic(2));
    command::append(&scratch, &topic, 1, 0..2);
    for (flag, reason) in [
        ("--primary-key=id", "one job at a time"),
        ("--single-writer", "several writers"),
        ("--shard-by-host", "cannot be read with --shard-by-host"),
    ] {
        let (_, log) = ingest(&scratch, &topic, &["--shard=0/2", flag], 2).await;
        assert!(log.contains(reason), "{log}");
    }
    ingest(&scratch, &topic, &["--job=old"], 0).await;
    // Earlier releases kept no such record.
    std::fs::remove_file(scratch.in_table("blobflow/.shards-old")).unwrap();
    let (_, log) = ingest(&scratch, &topic, &["--job=old", "--shard=1/2"], 1).await;
    assert!(log.contains("started without shards"), "{log}");
    ingest(&scratch, &topic, &["--job=old"], 0).await;
    scratch.assert_whole(&[(Behaviour::Ok, SIZE); 2]).await;
}
