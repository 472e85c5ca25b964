//! Timers, windows and the time to live, in the harness and in a job.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use blobflow_runtime::{Clock, Operator};
use blobflow_testkit::Harness;
use blobflow_timers::{KeyedProcess, KeyedTimers, Window};

use crate::support::*;

/// A record sets its key's timer for that second, or cancels it if negative. A timer emits its key
/// and its second.
async fn alarms(tasks: usize) -> Harness<impl Operator<In = (u64, i64), Out = (u64, u64)>> {
    let make = || {
        KeyedProcess::<(u64, i64), _, (), _>::new(
            |record| record.0,
            |key, (_, second)| match UNIX_EPOCH + secs(second.unsigned_abs()) {
                at if second < 0 => key.cancel_timer(at),
                at => key.set_timer(at),
            },
            |key, at| key.emit((*key.key(), since_1970(at))),
        )
    };
    Harness::open(tasks, make).await.unwrap().key_by(|record| record.0)
}

#[tokio::test]
async fn timers_fire_once_in_order_and_not_before_their_time() {
    let mut alarms = alarms(1).await;
    let records = [(1, 30), (2, 20), (1, 10), (1, 10), (2, 15), (2, -15), (1, 99)];
    assert_eq!(alarms.feed(records).await.unwrap(), []);
    assert_eq!(alarms.advance_clock(secs(9)).await.unwrap(), []);
    assert_eq!(alarms.advance_clock(secs(21)).await.unwrap(), [(1, 10), (2, 20), (1, 30)]);
    assert_eq!(alarms.feed([(3, 5)]).await.unwrap(), [(3, 5)]);
    assert_eq!(alarms.finish().await.unwrap(), [(1, 99)]);
}

#[tokio::test]
async fn timers_follow_their_keys_to_any_parallelism() {
    let mut alarms = alarms(2).await;
    alarms.feed((0..5000).flat_map(|key| [(key, 10), (key, 20)])).await.unwrap();
    let saved = alarms.snapshot().await.unwrap();
    alarms.restore(&saved, 5).await.unwrap();
    // Only the task that has a key's timer can cancel it.
    alarms.feed((0..5000).map(|key| (key, -10))).await.unwrap();
    let saved = alarms.snapshot().await.unwrap();
    alarms.restore(&saved, 1).await.unwrap();
    let fired = sorted(alarms.advance_clock(secs(20)).await.unwrap());
    assert_eq!(fired, Vec::from_iter((0..5000).map(|key| (key, 20))));
}

#[tokio::test]
async fn a_repeating_timer_ends_with_the_input_and_stays_ended_after_a_restore() {
    let make = || {
        KeyedProcess::<(), (), (), _>::new(
            |()| (),
            |key, ()| key.set_timer(key.now() + secs(10)),
            |key, at| {
                key.emit(since_1970(at));
                key.set_timer(at + secs(10));
            },
        )
    };
    let mut ticks = Harness::open(1, make).await.unwrap();
    ticks.feed([()]).await.unwrap();
    assert_eq!(ticks.advance_clock(secs(35)).await.unwrap(), [10, 20, 30]);
    assert_eq!(ticks.finish().await.unwrap(), [40]);
    let saved = ticks.snapshot().await.unwrap();
    ticks.restore(&saved, 1).await.unwrap();
    assert_eq!(ticks.finish().await.unwrap(), [0; 0]);
}

fn bounds(windows: Vec<Window<char, u64>>) -> Vec<(char, u64, u64, u64)> {
    let flat = |it: Window<_, _>| (it.key, since_1970(it.start), since_1970(it.end), it.value);
    sorted(windows.into_iter().map(flat).collect())
}

#[tokio::test]
async fn windows_are_aligned_survive_a_restore_and_close_with_the_input() {
    let make = || KeyedProcess::tumbling_window(|c: &char| *c, secs(60), |n: &mut u64, _| *n += 1);
    let mut counts = Harness::open(2, make).await.unwrap().key_by(|c| *c);
    counts.advance_clock(secs(70)).await.unwrap();
    counts.feed("aab".chars()).await.unwrap();
    let saved = counts.snapshot().await.unwrap();
    counts.restore(&saved, 3).await.unwrap();
    assert_eq!(counts.advance_clock(secs(49)).await.unwrap(), []);
    counts.feed("a".chars()).await.unwrap();
    let closed = counts.advance_clock(secs(1)).await.unwrap();
    assert_eq!(closed[0].start_millis(), 60_000);
    assert_eq!(bounds(closed), [('a', 60, 120, 3), ('b', 60, 120, 1)]);
    counts.feed("b".chars()).await.unwrap();
    assert_eq!(bounds(counts.finish().await.unwrap()), [('b', 120, 180, 1)]);
}

#[tokio::test]
async fn a_record_that_comes_before_a_late_timer_has_fired_joins_the_next_window() {
    let make = || KeyedProcess::tumbling_window(|c: &char| *c, secs(60), |n: &mut u64, _| *n += 1);
    let mut counts = Harness::open(1, make).await.unwrap();
    counts.feed("a".chars()).await.unwrap();
    // Moving the clock itself gives the timer no chance to fire.
    counts.contexts().for_each(|context| context.clock().advance(secs(60)));
    assert_eq!(bounds(counts.feed("aa".chars()).await.unwrap()), [('a', 0, 60, 1)]);
    assert_eq!(bounds(counts.finish().await.unwrap()), [('a', 60, 120, 2)]);
}

#[tokio::test]
async fn state_lives_until_its_key_has_been_silent_for_the_time_to_live() {
    let first_sighting = |seen: &mut Option<()>, c| seen.replace(()).is_none().then_some(c);
    let make = move || KeyedProcess::with_ttl(|c: &char| *c, secs(10), first_sighting);
    let mut distinct = Harness::open(1, make).await.unwrap().key_by(|c| *c);
    assert_eq!(distinct.feed("aab".chars()).await.unwrap(), ['a', 'b']);
    distinct.advance_clock(secs(9)).await.unwrap();
    assert_eq!(distinct.feed("a".chars()).await.unwrap(), []);
    distinct.finish().await.unwrap();

    let saved = distinct.snapshot().await.unwrap();
    distinct.restore(&saved, 2).await.unwrap();
    distinct.advance_clock(secs(1)).await.unwrap();
    assert_eq!(distinct.feed("ab".chars()).await.unwrap(), ['b']);
}

#[tokio::test]
async fn expired_state_leaves_the_checkpoint() {
    let (rig, clock) = (Rig::new(), Clock::manual(UNIX_EPOCH));
    let job = rig.builder().clock(clock.clone()).build();
    job.source("numbers", rig.numbers(0..99))
        .key_by(2, |n| *n)
        .process_with_ttl("seen", secs(10), |seen, n| seen.replace(n))
        .for_each(drop);
    rig.allow(20);
    let handle = start(job).await;
    until_count(&handle, "seen.records", 20).await;
    let size = async || {
        let name = format!("state/checkpoint-{}", checkpoint(&handle).await);
        rig.path(&name).metadata().unwrap().len()
    };
    let full = size().await;
    clock.advance(secs(10));
    within(async { while size().await + 20 * 4 > full {} }).await;
    rig.stop(handle).await;
}

#[tokio::test]
async fn the_system_clock_closes_a_window_while_no_record_comes() {
    let (rig, (report, mut reports)) = (Rig::new(), tokio::sync::mpsc::unbounded_channel());
    let job = rig.job();
    job.source("numbers", rig.numbers(0..99))
        .key_by(1, |_| ())
        .tumbling_window("sum", Duration::from_millis(20), |sum: &mut u64, n| *sum += n)
        .for_each(move |window| report.send(window).unwrap());
    rig.allow(BATCH);
    let handle = start(job).await;
    let window = within(reports.recv()).await.unwrap();
    assert!(window.value == 45 && window.end <= SystemTime::now(), "{window:?}");
    rig.stop(handle).await;
}
