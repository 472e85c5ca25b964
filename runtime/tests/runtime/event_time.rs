//! Windows, timers and joins on event time, in the harness and in small jobs.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use blobflow_runtime::{Operator, Stream};
use blobflow_testkit::Harness;
use blobflow_timers::{AddWatermarks, KeyedProcess, KeyedTimers, Watermarks, Window, Within};

use crate::support::*;

/// A key and a second.
type Event = (char, u64);

fn at(second: u64) -> SystemTime {
    UNIX_EPOCH + secs(second)
}

fn bounds(windows: Vec<Window<char, u64>>) -> Vec<(char, u64, u64, u64)> {
    let flat = |it: Window<_, _>| (it.key, since_1970(it.start), since_1970(it.end), it.value);
    sorted(windows.into_iter().map(flat).collect())
}

fn key(event: &Event) -> char {
    event.0
}

fn count(count: &mut u64, _: Event) {
    *count += 1;
}

fn add(count: &mut u64, more: &u64) {
    *count += more;
}

async fn harness<S: 'static, U: Send + 'static>(
    make: fn() -> KeyedProcess<Event, char, S, U>,
) -> Harness<impl Operator<In = Event, Out = U>> {
    Harness::open(2, move || make().event_time(|it| at(it.1))).await.unwrap().key_by(key)
}

#[tokio::test]
async fn a_restore_at_any_parallelism_never_reopens_a_window() {
    let mut counts = harness(|| KeyedProcess::tumbling_window(key, secs(10), count)).await;
    counts.feed([('a', 12), ('a', 3), ('b', 9), ('a', 10)]).await.unwrap();
    assert_eq!(counts.advance_clock(secs(999)).await.unwrap(), []);
    assert_eq!(counts.advance_watermark(at(9)).await.unwrap(), []);
    let closed = counts.advance_watermark(at(15)).await.unwrap();
    assert_eq!(bounds(closed), [('a', 0, 10, 1), ('b', 0, 10, 1)]);
    let saved = counts.snapshot().await.unwrap();
    for tasks in [1, 5] {
        counts.restore(&saved, tasks).await.unwrap();
        let late = counts.feed([('z', 9)]).await.unwrap_err().to_string();
        assert!(
            late.contains("9000 ms since 1970, and the watermark is at 15000")
                && late.contains("with `late`"),
            "{late}"
        );
    }

    counts.restore(&saved, 3).await.unwrap();
    counts.feed([('a', 11)]).await.unwrap();
    assert_eq!(bounds(counts.finish().await.unwrap()), [('a', 10, 20, 3)]);
    let finished = counts.snapshot().await.unwrap();
    counts.restore(&finished, 2).await.unwrap();
    counts.feed([('b', 20)]).await.unwrap();
    counts.feed([('b', 19)]).await.unwrap_err();
}

#[tokio::test]
async fn a_record_that_any_of_its_sliding_windows_would_miss_is_late() {
    let mut counts =
        harness(|| KeyedProcess::sliding_window(key, secs(10), secs(5), count, add)).await;
    counts.feed([('a', 2), ('a', 7), ('a', 31)]).await.unwrap();
    let closed = counts.advance_watermark(at(32)).await.unwrap();
    assert_eq!(bounds(closed), [('a', 0, 5, 1), ('a', 0, 10, 2), ('a', 5, 15, 1)]);
    counts.feed([('a', 30)]).await.unwrap();
    counts.feed([('a', 29)]).await.unwrap_err();

    let gaps = || KeyedProcess::sliding_window(key, secs(5), secs(10), count, add);
    let refusal = Harness::open(1, gaps).await.err().unwrap().to_string();
    assert!(refusal.contains("at most its size"), "{refusal}");
}

#[tokio::test]
async fn sliding_and_session_windows_follow_the_clock_too() {
    let sliding = || KeyedProcess::sliding_window(key, secs(10), secs(5), count, add);
    let sessions = || KeyedProcess::session_window(key, secs(10), count, add);
    let expected = [vec![(15, 25, 1), (20, 30, 2), (25, 35, 1)], vec![(20, 36, 2)]];
    for (make, expected) in [sliding, sessions].into_iter().zip(expected) {
        let (mut counts, mut all) = (Harness::open(1, make).await.unwrap(), Vec::new());
        for pause in [20, 6] {
            all.extend(counts.advance_clock(secs(pause)).await.unwrap());
            all.extend(counts.feed([('a', 0)]).await.unwrap());
        }
        all.extend(counts.advance_clock(secs(11)).await.unwrap());
        assert_eq!(Vec::from_iter(bounds(all).iter().map(|it| (it.1, it.2, it.3))), expected);
    }
}

#[tokio::test]
async fn timers_and_a_time_to_live_follow_the_records_own_time() {
    let mut alarms = harness(|| {
        KeyedProcess::<_, _, (), _>::new(
            key,
            |key, _| key.set_timer(key.now() + secs(5)),
            |key, time| key.emit((since_1970(time), since_1970(key.now()))),
        )
    })
    .await;
    alarms.feed([('a', 20), ('a', 10)]).await.unwrap();
    assert_eq!(alarms.advance_watermark(at(24)).await.unwrap(), [(15, 15)]);
    // A timer that the end of input fires early does not make a later run's records late.
    assert_eq!(alarms.finish().await.unwrap(), [(25, 25)]);
    let saved = alarms.snapshot().await.unwrap();
    alarms.restore(&saved, 1).await.unwrap();
    alarms.feed([('b', 24)]).await.unwrap();

    let mut distinct = harness(|| {
        KeyedProcess::with_ttl(key, secs(10), |seen, it| seen.replace(()).is_none().then_some(it.1))
    })
    .await;
    assert_eq!(distinct.feed([('a', 8), ('a', 2)]).await.unwrap(), [8]);
    distinct.advance_watermark(at(17)).await.unwrap();
    assert_eq!(distinct.feed([('a', 17)]).await.unwrap(), []);
    distinct.advance_watermark(at(27)).await.unwrap();
    assert_eq!(distinct.feed([('a', 27)]).await.unwrap(), [27]);
}

#[tokio::test]
async fn other_spans_or_another_kind_of_time_are_refused_on_a_restore() {
    let mut counts =
        harness(|| KeyedProcess::sliding_window(key, secs(10), secs(5), count, add)).await;
    counts.feed([('a', 7)]).await.unwrap();
    let saved = counts.snapshot().await.unwrap();
    let sliding = |slide| KeyedProcess::sliding_window(key, secs(10), secs(slide), count, add);
    let other_slide = move || sliding(2).event_time(|it| at(it.1));
    let refusals = [
        Harness::open(1, other_slide).await.unwrap().restore(&saved, 1).await,
        Harness::open(1, move || sliding(5)).await.unwrap().restore(&saved, 1).await,
    ];
    for refusal in refusals.map(|it| it.unwrap_err().to_string()) {
        assert!(refusal.contains("another size, slide, gap or kind of time"), "{refusal}");
    }
    let empty =
        Harness::open(1, || KeyedProcess::tumbling_window(key, Duration::ZERO, count)).await;
    assert!(empty.err().unwrap().to_string().contains("must be above 0"));
}

#[tokio::test]
async fn a_time_in_another_unit_or_before_1970_is_refused() {
    for millis in [1_800_000_000_000_000_i64, -1] {
        let make =
            move || KeyedProcess::tumbling_window(key, secs(1), count).event_time(move |_| millis);
        let error = Harness::open(1, make).await.unwrap().feed([('a', 0)]).await.unwrap_err();
        assert!(error.to_string().contains("give a number in milliseconds"), "{error}");
    }
}

fn in_time(numbers: Stream<u64>, name: &str) -> Stream<u64> {
    numbers.watermarks(name, Watermarks::new(|n: &u64| *n, Duration::ZERO))
}

#[tokio::test]
async fn event_time_that_could_never_move_is_refused() {
    let rig = Rig::new();
    let job = rig.job();
    in_time(job.source("one", rig.numbers(0..9)), "time")
        .union(job.source("other", rig.numbers(0..9)))
        .key_by(1, |_| ())
        .event_time(|n| *n)
        .tumbling_window("sum", secs(1), |sum: &mut u64, n| *sum += n)
        .for_each(drop);
    assert!(refusal(job).await.to_string().contains("call `watermarks` on each stream"));

    let job = rig.job();
    let (left, right) = in_time(job.source("one", rig.numbers(0..9)), "time").fork();
    let left = left.key_by(1, |n| *n).event_time(|n| *n);
    left.join("join", right.key_by(1, |n| *n), Within::window(secs(1)), |_, _| ()).for_each(drop);
    assert!(task_failure(rig.run(job).await).1.contains("call `event_time` on both"));
}

#[tokio::test]
async fn the_watermark_frees_a_joins_state_also_after_one_side_has_ended() {
    let rig = Rig::new();
    let (job, table) = (rig.job(), rig.table());
    let side = |name: &str, numbers| {
        let numbers = in_time(job.source(name, rig.numbers(numbers)), &format!("{name}-time"));
        numbers.key_by(2, |n| *n).event_time(|n| *n)
    };
    let within = Within::interval(Duration::ZERO, Duration::from_millis(3));
    (side("left", 0..9999)
        .left_join("join", side("right", 0..1000), within, |n, it| (*n, it.is_some())))
    .sink("rows", table.clone());
    rig.allow(2000);
    let handle = start(job).await;
    until_rows(&handle, &table, 1996).await;
    assert_eq!(table.sorted(), Vec::from_iter((0..1996).map(|n| (n, n < 1000))));
    let bytes: u64 = handle.metrics().tasks().iter().map(|task| task.state_bytes).sum();
    assert!((1..500).contains(&bytes), "{bytes}");
    rig.stop(handle).await;
}

#[tokio::test]
async fn a_late_record_of_a_side_with_no_late_stream_fails_the_job() {
    let rig = Rig::new();
    let (job, table) = (rig.job(), rig.table());
    let (left, right) = in_time(job.source("numbers", rig.numbers(0..30)), "time").fork();
    let left = left.key_by(1, |n| *n).event_time(|n| *n).late(move |it| it.sink("late", table));
    let right = right.key_by(1, |n| *n).event_time(|n| n % 29);
    let within = Within::interval(Duration::ZERO, Duration::ZERO);
    left.join("join", right, within, |_, _| ()).for_each(drop);
    rig.allow(20);
    let handle = start(job).await;
    until(|| handle.metrics().tasks()[1].watermark.nanos > 0).await;
    rig.allow_all();
    assert!(task_failure(rig.end(handle).await).1.contains("a record is late: its time is 0 ms"));
}
