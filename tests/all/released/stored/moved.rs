//! A job without `--job` that was stopped, went on after its lists had moved, and was stopped again.

use super::origin::{Answer, bodies};
use super::site::{Site, column};

pub async fn write(site: &Site) {
    site.write_list(0..5);
    site.origin.answer([3, 4], Answer::Never);
    site.interrupt("ingest lists", 3, 2).await;
    std::fs::rename(site.path("lists"), site.path("moved")).unwrap();
    site.origin.answer([3], Answer::Body);
    site.interrupt("ingest moved", 1, 1).await;
    site.write("job-name", site.job_name("moved"));
}

pub async fn resume(site: &Site) {
    site.adopt_job("moved");
    for rows in [1, 0] {
        assert_eq!(site.run("ingest moved").await["rows"], rows);
    }
    assert_eq!(site.origin.requests(), [4]);
    assert_eq!(column(&site.rows(false).await, "blob"), bodies(0..5));
}
