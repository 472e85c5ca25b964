//! What the process's threads are doing, from `/proc`.

use std::collections::HashMap;
use std::fs;
use std::time::Duration;

/// The unit of the times in `/proc`.
const TICK: Duration = Duration::from_millis(10);

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct ThreadLoad {
    /// Threads that are on a core or wait for one now.
    pub runnable: u64,
    /// Threads that wait for a disk now.
    pub on_disk: u64,
    /// The processor time of all threads since the last look.
    pub cpu: Duration,
    /// That of the busiest one.
    pub most_cpu: Duration,
}

/// Each thread's processor time at the last look, in ticks.
#[derive(Default)]
pub(super) struct Threads(HashMap<i32, u32>);

impl Threads {
    /// Leaves out the calling thread. `None` if `/proc` cannot be read.
    pub(super) fn look(&mut self) -> Option<ThreadLoad> {
        let own = rustix::thread::gettid().as_raw_nonzero().get();
        let (mut load, mut now) = (ThreadLoad::default(), HashMap::new());
        for entry in fs::read_dir("/proc/self/task").ok()?.flatten() {
            // A thread may end at any time.
            let Ok(line) = fs::read_to_string(entry.path().join("stat")) else { continue };
            let Some((id, state, ticks)) = parse(&line).filter(|it| it.0 != own) else { continue };
            let cpu = TICK * ticks.saturating_sub(self.0.get(&id).copied().unwrap_or(0));
            load.runnable += u64::from(state == "R");
            load.on_disk += u64::from(state == "D");
            (load.cpu, load.most_cpu) = (load.cpu + cpu, load.most_cpu.max(cpu));
            now.insert(id, ticks);
        }
        self.0 = now;
        Some(load)
    }
}

/// A thread's id, state, and user and system time: fields 1, 3, 14 and 15 in proc_pid_stat(5).
fn parse(stat: &str) -> Option<(i32, &str, u32)> {
    // The thread's name comes second, and may hold anything.
    let (start, rest) = stat.rsplit_once(") ")?;
    let mut fields = rest.split(' ');
    let (state, user, system) = (fields.next()?, fields.nth(10)?, fields.next()?);
    let ticks = user.parse::<u32>().ok()?.checked_add(system.parse().ok()?)?;
    Some((start.split(' ').next()?.parse().ok()?, state, ticks))
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
    use std::time::Instant;

    use super::*;

    #[test]
    fn a_threads_name_does_not_shift_its_fields() {
        let stat = "71 (a) R (b) D 1 71 71 0 -1 4194368 9 0 0 0 120 34 0 0 20 0 9 0 55";
        assert_eq!(parse(stat), Some((71, "D", 154)));
        assert_eq!(parse("71 (a) R 1"), None);
    }

    #[test]
    fn a_thread_that_spins_is_seen_running_and_using_time() {
        let (is_seen, began) = (AtomicBool::new(false), Instant::now());
        let goes_on = || !is_seen.load(Relaxed) && began.elapsed() < Duration::from_secs(60);
        std::thread::scope(|scope| {
            scope.spawn(|| while goes_on() {});
            let mut threads = Threads::default();
            threads.look();
            while goes_on() {
                let load = threads.look().unwrap();
                is_seen.store(load.runnable > 0 && load.most_cpu >= TICK, Relaxed);
            }
        });
        assert!(is_seen.into_inner());
    }
}
