//! Measures a lookup join by descriptor on Linux: `cargo bench --bench lookup -- [KEYS...]`.

use std::error::Error;
use std::path::Path;
use std::process::Command;
use std::sync::Arc;
use std::time::Instant;

use arrow_array::{ArrayRef, Int64Array, LargeBinaryArray, RecordBatch};
use blobflow::lookup::LookupJoin;
use blobflow::router::Router;
use blobflow::runtime::{Job, Source, TaskContext, TaskError, async_trait};
use blobflow::sink::BlobSink;
use blobflow::source::Iter;
use blobflow::table::Table;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const BATCH: u64 = 4096;
const MOST_LOOKUPS: u64 = 2_000_000;
/// Few enough that their pages fit in the default cache memory, whatever the table's size.
const HOT_KEYS: u64 = 50_000;
/// `/proc` counts processor time in hundredths of a second.
const TICKS: f64 = 100.0;

#[tokio::main]
async fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).filter(|it| it != "--bench").collect();
    if let [command, dir, keys] = &arguments[..]
        && command == "measure"
    {
        return measure(dir.as_ref(), keys.parse()?).await;
    }
    let sizes: Vec<u64> = match arguments.iter().map(|it| it.parse()).collect() {
        Ok(sizes) if !arguments.is_empty() => sizes,
        // `cargo test --all-targets` runs this too, unoptimised and with its own arguments.
        _ if !std::env::args().any(|it| it == "--bench") => vec![2000],
        Ok(_) => vec![1_000_000, 10_000_000],
        Err(error) => return Err(format!("give numbers of keys: {error}").into()),
    };
    println!(
        "| Table | Keys | Bootstrap, s | Cache, bytes a row | Peak memory, MiB \
         | Lookups a core-second, any key | The same, {HOT_KEYS} hot keys |\n{}|",
        "|---".repeat(7)
    );
    for keys in sizes {
        for (kind, is_keyed) in [("append", false), ("primary key", true)] {
            let dir = tempfile::tempdir()?;
            write(dir.path(), keys, is_keyed).await?;
            // A process of its own keeps the writer's memory out of the figure.
            let mut child = Command::new(std::env::current_exe()?);
            let output = child.arg("measure").arg(dir.path()).arg(keys.to_string()).output()?;
            if !output.status.success() {
                return Err(String::from_utf8_lossy(&output.stderr).into());
            }
            print!("| {kind} | {keys} | {}", String::from_utf8(output.stdout)?);
        }
    }
    Ok(())
}

/// Distinct for each row, and in no order, which is the hard case for a load.
fn key_of(row: u64) -> i64 {
    row.wrapping_mul(0x9e37_79b9_7f4a_7c15).cast_signed()
}

async fn write(dir: &Path, keys: u64, is_keyed: bool) -> Result<()> {
    let batch = move |start: u64| {
        let rows = start..keys.min(start + BATCH);
        let ids: ArrayRef = Arc::new(Int64Array::from_iter_values(rows.clone().map(key_of)));
        let images = Arc::new(LargeBinaryArray::from_iter_values(rows.map(u64::to_le_bytes)));
        RecordBatch::try_from_iter([("id", ids), ("image", images)]).expect("equal lengths")
    };
    let sink = BlobSink::new(Table::new(dir, "images")?).inline("image", "image");
    let job = Job::builder(dir.join("write")).build();
    let rows = job.source("rows", Iter::new((0..keys).step_by(BATCH as usize))).map(batch);
    let sink = sink.primary_key(is_keyed.then_some("id"));
    rows.route("spread", Router::spread_rows(), 1).sink("table", sink);
    job.start().await?.wait().await?;
    Ok(())
}

async fn measure(dir: &Path, keys: u64) -> Result<()> {
    let ((input, fed), (done, output)) = (unbounded_channel(), unbounded_channel());
    let job = Job::builder(dir.join("join")).spill_root(dir.join("spill")).build();
    let join =
        LookupJoin::inner(Table::new(dir, "images")?).on("id", "id").blob_as_descriptor(true);
    let joined = join.apply("join", job.source("keys", Feed(fed))).await?;
    joined.for_each(move |batch| _ = done.send(batch.num_rows() as u64));
    let mut client = Client { input, output, random: fastrand::Rng::with_seed(1) };

    let start = Instant::now();
    let job = job.start().await?;
    let phases = async {
        client.look_up(1, keys).await?;
        let bootstrap = start.elapsed().as_secs_f64();
        let lookups = MOST_LOOKUPS.min(2 * keys);
        let mut rates = Vec::new();
        for among in [keys, keys.min(HOT_KEYS)] {
            client.look_up(lookups, among).await?;
            let before = processor_seconds()?;
            client.look_up(lookups, among).await?;
            rates.push(format!("{:.0}", lookups as f64 / (processor_seconds()? - before)));
        }
        let row_bytes = job.metrics().counter("join.cache_bytes.0").get() / keys;
        println!("{bootstrap:.2} | {row_bytes} | {} | {} |", peak_mebibytes()?, rates.join(" | "));
        Result::Ok(())
    };
    let measured = phases.await;
    drop(client);
    job.wait().await?;
    measured
}

struct Client {
    input: UnboundedSender<RecordBatch>,
    output: UnboundedReceiver<u64>,
    random: fastrand::Rng,
}

impl Client {
    /// Joins `count` keys, drawn from the table's first `among` rows.
    async fn look_up(&mut self, count: u64, among: u64) -> Result<()> {
        for start in (0..count).step_by(BATCH as usize) {
            let rows = start..count.min(start + BATCH);
            let keys = Int64Array::from_iter_values(rows.map(|_| key_of(self.random.u64(..among))));
            self.input.send(RecordBatch::try_from_iter([("id", Arc::new(keys) as ArrayRef)])?)?;
        }
        let mut matched = 0;
        while matched < count {
            matched += self.output.recv().await.ok_or("the job has ended")?;
        }
        Ok(())
    }
}

struct Feed(UnboundedReceiver<RecordBatch>);

#[async_trait]
impl Source for Feed {
    type Item = RecordBatch;
    type Position = ();

    async fn open(&mut self, _: &TaskContext, _: Option<()>) -> std::result::Result<(), TaskError> {
        Ok(())
    }

    async fn next(&mut self) -> std::result::Result<Option<Vec<RecordBatch>>, TaskError> {
        Ok(self.0.recv().await.map(|batch| vec![batch]))
    }

    fn position(&self) {}
}

/// User and system time, over all threads.
fn processor_seconds() -> Result<f64> {
    let stat = std::fs::read_to_string("/proc/self/stat")?;
    let fields = stat.rsplit(')').next().unwrap_or_default().split_whitespace();
    fields.skip(11).take(2).map(|ticks| Ok(ticks.parse::<f64>()? / TICKS)).sum()
}

fn peak_mebibytes() -> Result<u64> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).ok_or("no VmHWM")?;
    Ok(peak.trim().trim_end_matches(" kB").parse::<u64>()? >> 10)
}
