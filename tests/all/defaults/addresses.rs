//! A dataset of public lists reaches no private address. A loopback proxy plays the public hosts.

use std::process::{Command, Stdio};
use std::time::Duration;

use blobflow::prelude::*;

use super::*;
use crate::support::{Feed, batch, finish, text};

fn public_urls() -> impl Iterator<Item = String> {
    (0..20).map(|n| format!("http://img{n}.example/{n}"))
}

async fn through(proxy: &Site, scratch: &Scratch, arguments: &str, code: i32) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_blobflow"));
    command.args(arguments.split_whitespace()).current_dir(scratch.path(""));
    command.env_clear().env("HTTP_PROXY", proxy.url("")).env("NO_PROXY", "127.0.0.1");
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    finish(command.spawn().unwrap(), code).await;
}

#[tokio::test]
async fn the_first_rows_decide_for_every_later_job() {
    let table = format!("ingest --warehouse warehouse --table t {NULLS}");
    for job in [&table, "download --output out"] {
        let (scratch, proxy, inside) = (Scratch::new(), Site::start(), Site::start());
        let public = public_urls().collect::<Vec<_>>().join(" ");
        list(&scratch, &inside, "1.txt", &format!("{public} @stray"));
        through(&proxy, &scratch, &format!("{job} 1.txt"), 0).await;
        assert_eq!(proxy.saw(".example/"), 20);
        for (name, flags) in [("alone", ""), ("allowed", "--public-only=false"), ("after", "")] {
            list(&scratch, &inside, &format!("{name}.txt"), &format!("@{name}"));
            through(&proxy, &scratch, &format!("{job} {name}.txt {flags}"), 0).await;
        }
        list(&scratch, &inside, "internal.txt", &"@many ".repeat(10));
        through(&proxy, &scratch, &format!("{job} internal.txt"), 1).await;
        assert_eq!((inside.saw("/allowed"), inside.saw("")), (1, 1), "{job}");
    }
}

#[tokio::test]
async fn a_dataset_with_no_record_is_judged_by_its_own_rows() {
    let table = format!("ingest --warehouse warehouse --table t {NULLS}");
    for job in [&table, "download --output out"] {
        let (scratch, proxy, inside) = (Scratch::new(), Site::start(), Site::start());
        list(&scratch, &inside, "1.txt", &public_urls().collect::<Vec<_>>().join(" "));
        through(&proxy, &scratch, &format!("{job} 1.txt"), 0).await;
        let record = std::fs::remove_file(scratch.in_table("blobflow/.public-hosts"));
        record.or_else(|_| std::fs::write(scratch.path("out/.blobflow-rules.json"), "{}")).unwrap();
        list(&scratch, &inside, "2.txt", "@admin");
        through(&proxy, &scratch, &format!("{job} 2.txt"), 0).await;
        assert_eq!(inside.saw(""), 0, "{job}");
    }
}

#[tokio::test]
async fn a_list_that_cannot_be_fetched_is_named_without_its_token() {
    let site = Site::start();
    site.kill("l.csv");
    let said = run(&Scratch::new(), &format!("ingest {}?token=HUSH", site.url("l.csv")), 1).await;
    assert!(said.contains("l.csv") && said.contains("403") && !said.contains("HUSH"), "{said}");
}

#[tokio::test]
async fn a_stray_among_names_that_do_not_resolve_is_refused_too() {
    let (scratch, inside) = (Scratch::new(), Site::start());
    let silent_resolver = std::net::UdpSocket::bind("127.0.0.1:0").unwrap();
    list(&scratch, &inside, "1.txt", &(public_urls().collect::<Vec<_>>().join(" ") + " @stray"));
    let flags = "--connect-timeout 100ms --retries 0 --max-failure-ratio 1 --dns-server";
    let resolver = silent_resolver.local_addr().unwrap();
    let done = summary(&scratch, &format!("ingest 1.txt {NULLS} {flags} {resolver}")).await;
    assert_eq!((&done["nulls"]["refused"], inside.saw("")), (&1.into(), 0));
}

#[tokio::test]
async fn a_shard_that_gets_only_the_stray_judges_by_all_rows() {
    let table = format!("ingest --warehouse warehouse --table t {NULLS}");
    for job in [&table, "download --output out"] {
        let (proxy, inside) = (Site::start(), Site::start());
        for shard in 0..3 {
            let scratch = Scratch::new();
            list(&scratch, &inside, "1.txt", "@stray http://a.example/1 http://b.example/2");
            through(&proxy, &scratch, &format!("{job} 1.txt --shard {shard}/3"), 0).await;
        }
        assert_eq!((inside.saw(""), proxy.saw("")), (0, 2), "{job}");
    }
}

#[tokio::test]
async fn an_internal_dataset_stays_internal() {
    let (scratch, proxy, inside) = (Scratch::new(), Site::start(), Site::start());
    list(&scratch, &inside, "1.txt", "@first");
    list(&scratch, &inside, "2.txt", &(public_urls().collect::<Vec<_>>().join(" ") + " @second"));
    for name in ["1.txt", "2.txt"] {
        through(&proxy, &scratch, &format!("ingest {name} --warehouse warehouse --table t"), 0)
            .await;
    }
    assert_eq!(inside.saw(""), 2);
}

#[tokio::test]
async fn the_fetch_operator_judges_its_own_rows() {
    let (scratch, proxy) = (Scratch::new(), Site::start());
    let urls = text(public_urls().chain(["http://127.0.0.1/stray".to_owned()]));
    let fetcher = scratch.fetcher().proxy(proxy.url("")).build().unwrap();
    let fetch = Fetch::new(fetcher).column("url", "page").nulls(NullPolicy::new(true, true));
    let job = scratch.job().build();
    job.source("rows", Feed::of(&[batch([("url", urls)])]).source())
        .apply("fetch", move || fetch.operator())
        .for_each(drop);
    scratch.wait(job.start().await.unwrap()).await.unwrap();
    assert_eq!((proxy.saw(".example/"), proxy.saw("/stray")), (20, 0));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_task_that_gets_only_the_stray_judges_by_all_rows() {
    let (proxy, inside) = (Site::start(), Site::start());
    for place in 0..4 {
        let scratch = Scratch::new();
        let mut urls: Vec<_> = public_urls().take(3).collect();
        urls.insert(place, inside.url("stray"));
        let fetcher = scratch.fetcher().proxy(proxy.url("")).build().unwrap();
        let sink = scratch.sink().fetch("url", "page").fetcher(fetcher).null_on_fetch_failure(true);
        let job = scratch.job().build();
        job.source("rows", Iter::new([batch([("url", text(urls))])]))
            .route("spread", Router::spread_rows(), 4)
            .sink("pages", sink);
        scratch.wait(job.start().await.unwrap()).await.unwrap();
    }
    assert_eq!((proxy.saw(".example/"), proxy.saw("stray") + inside.saw("")), (12, 0));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_task_that_gets_only_the_stray_among_dead_names_refuses_it() {
    let (scratch, inside) = (Scratch::new(), Site::start());
    let silent_resolver = std::net::UdpSocket::bind("127.0.0.1:0").unwrap();
    let fetcher = Fetcher::builder().dns_server(silent_resolver.local_addr().unwrap());
    let fetcher = fetcher.connect_timeout(Duration::from_millis(100)).retries(0);
    let fetcher = fetcher.max_failure_ratio(1.0).build().unwrap();
    let sink = scratch.sink().fetch("url", "page").fetcher(fetcher).null_on_fetch_failure(true);
    let urls = text(public_urls().take(11).chain([inside.url("stray")]));
    let job = scratch.job().build();
    job.source("rows", Iter::new([batch([("url", urls)])]))
        .route("spread", Router::spread_rows(), 12)
        .sink("pages", sink);
    let running = job.start().await.unwrap();
    let metrics = running.metrics().clone();
    scratch.wait(running).await.unwrap();
    assert_eq!((Summary::of(&metrics).nulls["refused"], inside.saw("")), (1, 0));
}
