//! The floor of the comparison: fetches a file's URLs with plain reqwest and drops the bytes.

use std::error::Error;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

/// As many as blobflow sends to one host.
const CONNECTIONS: usize = 64;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let Some(list) = std::env::args().nth(1).filter(|it| !it.starts_with('-')) else {
        println!("benches/run starts this with a list of URLs");
        return Ok(());
    };
    let urls: Arc<[String]> = std::fs::read_to_string(list)?.lines().map(String::from).collect();
    let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
    let (client, next) =
        (reqwest::Client::builder().no_proxy().build()?, Arc::new(AtomicUsize::new(0)));
    let mut workers = tokio::task::JoinSet::new();
    for _ in 0..CONNECTIONS {
        let (client, urls, next) = (client.clone(), urls.clone(), next.clone());
        workers.spawn(async move {
            while let Some(url) = urls.get(next.fetch_add(1, Ordering::Relaxed)) {
                let mut response = client.get(url).send().await?.error_for_status()?;
                while response.chunk().await?.is_some() {}
            }
            Ok::<_, reqwest::Error>(())
        });
    }
    Ok(workers.join_all().await.into_iter().collect::<Result<_, _>>()?)
}
