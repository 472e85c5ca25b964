//! Open windows, state with a time to live, and a user's own timers.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use blobflow::prelude::*;
use blobflow::runtime::Clock;
use blobflow::timers::Window;

use super::operators::{SENT, numbers};
use super::pause::Output;
use super::site::{Site, run_to_end, stop};
use crate::support::until;

fn at(seconds: u64) -> SystemTime {
    UNIX_EPOCH + Duration::from_secs(seconds)
}

struct Outputs {
    windows: Output<Window<u64, u64>>,
    expired: Output<u64>,
    alive: Output<u64>,
    alarms: Output<(u64, SystemTime)>,
}

/// The first run is at second 70, and the next at second 100.
fn pipeline(site: &Site, is_first_run: bool) -> (Job, Outputs) {
    let (now, tasks) = if is_first_run { (70, 2) } else { (100, 3) };
    let job = site.job(site.path("state")).clock(Clock::manual(at(now))).build();
    let keyed =
        |name: &str| numbers(&job, &format!("to-{name}"), is_first_run).key_by(tasks, |it| it % 2);
    let counts = |name, ttl| {
        keyed(name).process_with_ttl(
            name,
            Duration::from_secs(ttl),
            |count: &mut Option<u64>, _| {
                *count.get_or_insert(0) += 1;
                *count
            },
        )
    };
    let minute = Duration::from_secs(60);
    let windows = keyed("windows").tumbling_window("windows", minute, |it: &mut u64, _| *it += 1);
    let alarms = keyed("alarms").process_with_timers::<(), _>(
        "alarms",
        |key, number| {
            if number < 3 {
                key.set_timer(at(90 + 10 * number));
            }
        },
        |key, time| key.emit((*key.key(), time)),
    );
    let outputs = Outputs {
        windows: Output::of(windows),
        expired: Output::of(counts("expired", 30)),
        alive: Output::of(counts("alive", 31)),
        alarms: Output::of(alarms),
    };
    (job, outputs)
}

pub async fn write(site: &Site) {
    let job = pipeline(site, true).0.start().await.unwrap();
    for node in ["windows", "expired", "alive", "alarms"] {
        until(&job, &format!("{node}.records"), SENT).await;
    }
    stop(job).await;
}

pub async fn resume(site: &Site) {
    let (job, outputs) = pipeline(site, false);
    run_to_end(job).await;
    let windows =
        outputs.windows.sorted().into_iter().map(|it| (it.key, it.start, it.end, it.value));
    assert_eq!(Vec::from_iter(windows), [0, 1].map(|key| (key, at(60), at(120), 2050)));
    assert_eq!(outputs.expired.sorted(), [1, 1, 2, 2]);
    assert_eq!(outputs.alive.sorted(), [2049, 2049, 2050, 2050]);
    assert_eq!(outputs.alarms.sorted(), [(0, at(90)), (0, at(110)), (1, at(100))]);
}
