//! Keyed state in its first version, resumed as it is and through a migration.

use blobflow::prelude::*;
use blobflow::runtime::{Migrate, Versioned};
use serde::{Deserialize, Serialize};

use super::operators::{SENT, numbers};
use super::pause::Output;
use super::site::{Site, run_to_end, stop};
use crate::support::until;

#[derive(Clone, Default, Serialize, Deserialize)]
struct Visits {
    count: u64,
}

impl Migrate for Visits {
    const VERSION: u32 = 1;
    type Previous = u64;

    fn migrate(count: u64) -> Self {
        Self { count }
    }
}

#[derive(Clone, Default, Serialize, Deserialize)]
struct Split {
    earlier: u64,
    later: u64,
}

impl Migrate for Split {
    const VERSION: u32 = 2;
    type Previous = Versioned<Visits>;

    fn migrate(visits: Self::Previous) -> Self {
        Self { earlier: visits.count, later: 0 }
    }
}

fn visits(job: &Job, name: &str, is_first_run: bool) -> Output<u64> {
    let keyed = numbers(job, &format!("to-{name}"), is_first_run).key_by(2, |it| it % 2);
    let visits = keyed.fold(name, |visits: &mut Versioned<Visits>, _| visits.count += 1);
    Output::of(visits.map(|(_, visits)| visits.count))
}

pub async fn write(site: &Site) {
    let job = site.job(site.path("state")).build();
    let _outputs = ["kept", "migrated"].map(|name| visits(&job, name, true));
    let job = job.start().await.unwrap();
    until(&job, "kept.records", SENT).await;
    until(&job, "migrated.records", SENT).await;
    stop(job).await;
}

pub async fn resume(site: &Site) {
    let job = site.job(site.path("state")).build();
    let kept = visits(&job, "kept", false);
    let keyed = numbers(&job, "to-migrated", false).key_by(3, |it| it % 2);
    let migrated = keyed.fold("migrated", |split: &mut Versioned<Split>, _| split.later += 1);
    let migrated = Output::of(migrated.map(|(_, split)| (split.earlier, split.later)));
    run_to_end(job).await;
    assert_eq!(kept.records(), [2050; 2]);
    assert_eq!(migrated.records(), [(2048, 2); 2]);
}
