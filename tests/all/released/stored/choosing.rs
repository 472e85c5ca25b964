//! A job that chooses rows and columns in every way, stopped at its limit with an unfinished row.

use super::origin::{Answer, bodies, url};
use super::site::{Site, column, id_of};

const INGEST: &str = "ingest chosen.csv --job chosen --parallelism 1 --select id,url \
                      --where lang='en' --distinct url --skip-existing url";

pub async fn write(site: &Site) {
    site.append(0..2).await;
    // Each object is there twice, and the fifth in German.
    let line =
        |id: u32| format!("{id},{},{}\n", url(id / 2), if id / 2 == 4 { "de" } else { "en" });
    site.write("chosen.csv", format!("id,url,lang\n{}", (0..20).map(line).collect::<String>()));
    site.origin.answer([5], Answer::Never);
    site.interrupt(&format!("{INGEST} --limit 3"), 2, 1).await;
}

pub async fn resume(site: &Site) {
    site.run(&format!("{INGEST} --limit 5")).await;
    assert_eq!(site.origin.sorted_requests(), [5, 6, 7]);
    let rows = site.rows(false).await;
    assert_eq!(Vec::from_iter(rows.iter().map(id_of)), [0, 1, 4, 6, 10, 12, 14]);
    assert_eq!(column(&rows, "blob"), bodies([0, 1, 2, 3, 5, 6, 7]));
}
