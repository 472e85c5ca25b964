//! A finished `blobflow ingest` without `--job`.

use super::origin::bodies;
use super::site::{Site, column};

pub async fn write(site: &Site) {
    site.write_list(0..3);
    site.write_list(3..5);
    site.run("ingest lists").await;
    site.write("job-name", site.job_name("lists"));
}

pub async fn resume(site: &Site) {
    site.adopt_job("lists");
    assert_eq!(site.run("ingest lists").await["rows"], 0);
    site.write_list(5..7);
    site.run("ingest lists").await;
    assert_eq!(site.origin.sorted_requests(), [5, 6]);
    assert_eq!(column(&site.rows(false).await, "blob"), bodies(0..7));
}
