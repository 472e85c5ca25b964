//! Stands between a client and the mock broker, to do what the mock cannot: change a topic's
//! partitions, look up a time, report an aborted transaction, damage a batch, and make a topic again.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

use blobflow::kafka::Kafka;
use blobflow::kafka::testing::MockTopic;
use blobflow::kafka::testing::rdkafka::types::RDKafkaApiKey as Api;

use super::TOPIC;
use super::coordinator::Ledger;

type Edit = dyn FnMut(&[u8], &mut Vec<u8>) + Send;

struct Shared {
    broker: SocketAddr,
    /// Changes the responses of one API. It also gets the request.
    edit: Option<(Api, Box<Edit>)>,
    ledger: Option<Arc<Mutex<Ledger>>>,
    served: usize,
}

pub struct Proxy {
    address: SocketAddr,
    shared: Arc<Mutex<Shared>>,
}

impl Proxy {
    pub fn to(topic: &MockTopic) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let shared = Arc::new(Mutex::new(Shared {
            broker: broker(topic),
            edit: None,
            ledger: None,
            served: 0,
        }));
        let proxy = Self { address: listener.local_addr().unwrap(), shared: shared.clone() };
        std::thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let shared = shared.clone();
                std::thread::spawn(move || relay(client, &shared));
            }
        });
        proxy
    }

    /// Limits the broker to the protocol versions whose layout the edits assume.
    pub fn editing(topic: &MockTopic) -> Self {
        for (api, newest) in [(Api::Metadata, 4), (Api::Fetch, 4), (Api::ListOffsets, 2)] {
            topic.cluster().apiversion(api, Some(0), Some(newest)).unwrap();
        }
        Self::to(topic)
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    pub fn kafka(&self) -> Kafka {
        Kafka::new(self.address.to_string(), TOPIC)
    }

    /// The bytes of all responses so far.
    pub fn served(&self) -> usize {
        self.shared.lock().unwrap().served
    }

    /// Serves another cluster's topic from now on, and closes no connection.
    pub fn switch_to(&self, topic: &MockTopic) {
        self.shared.lock().unwrap().broker = broker(topic);
    }

    /// Shows `ledger` every request, and lets it change the response.
    pub fn keep(&self, ledger: Arc<Mutex<Ledger>>) {
        self.shared.lock().unwrap().ledger = Some(ledger);
    }

    /// Lists only the first `shown` partitions.
    pub fn list_partitions(&self, shown: usize) {
        const PARTITION_BYTES: usize = 26;
        self.edit(Api::Metadata, move |_, response| {
            // After the name come a flag, the count and the partitions.
            let Some(count) = after(response, TOPIC.as_bytes()).map(|at| at + 1) else { return };
            response[count..count + 4].copy_from_slice(&(shown as u32).to_be_bytes());
            response.truncate(count + 4 + shown * PARTITION_BYTES);
        });
    }

    /// Answers that `offset` is the first of the only partition from the time `millis` on.
    pub fn index_time(&self, millis: i64, offset: i64) {
        self.edit(Api::ListOffsets, move |request, response| {
            if request.ends_with(&millis.to_be_bytes()) {
                response.truncate(response.len() - 8);
                response.extend(offset.to_be_bytes());
            }
        });
    }

    /// Reports the batch at `offset` as aborted. Like a real broker, it tells only a client that
    /// asks for committed records.
    pub fn report_aborted(&self, offset: i64) {
        self.edit(Api::Fetch, move |request, response| {
            let isolation = after(request, b"blobflow").unwrap() + 16;
            let aborted = after(response, TOPIC.as_bytes()).unwrap() + 26;
            let batch = &response[aborted + 8..];
            if request[isolation] == 1 && batch.starts_with(&offset.to_be_bytes()) {
                let producer = &batch[43..51];
                let list = [&1_u32.to_be_bytes()[..], producer, &offset.to_be_bytes()].concat();
                response.splice(aborted..aborted + 4, list);
            }
        });
    }

    /// Changes the first byte of `part` wherever a fetch would give it.
    pub fn damage(&self, part: &'static [u8]) {
        self.edit(Api::Fetch, move |_, response| {
            if let Some(end) = after(response, part) {
                response[end - part.len()] ^= 1;
            }
        });
    }

    fn edit(&self, api: Api, edit: impl FnMut(&[u8], &mut Vec<u8>) + Send + 'static) {
        self.shared.lock().unwrap().edit = Some((api, Box::new(edit)));
    }
}

fn broker(topic: &MockTopic) -> SocketAddr {
    topic.cluster().bootstrap_servers().parse().unwrap()
}

/// Where the first `part` in `bytes` ends.
fn after(bytes: &[u8], part: &[u8]) -> Option<usize> {
    bytes.windows(part.len()).position(|it| it == part).map(|at| at + part.len())
}

fn relay(mut client: TcpStream, shared: &Mutex<Shared>) -> io::Result<()> {
    let (own, mut upstream) = (client.local_addr()?, None);
    loop {
        let request = read_frame(&mut client)?;
        let ledger = shared.lock().unwrap().ledger.clone();
        if let Some(response) = ledger.as_ref().and_then(|it| it.lock().unwrap().answer(&request)) {
            write_frame(&mut client, &response)?;
            continue;
        }
        let broker = shared.lock().unwrap().broker;
        let mut link = match upstream.take() {
            Some((address, link)) if address == broker => link,
            _ => TcpStream::connect(broker)?,
        };
        write_frame(&mut link, &request)?;
        let mut response = read_frame(&mut link)?;
        upstream = Some((broker, link));

        let is = |api: Api| request.starts_with(&i16::from(api).to_be_bytes());
        let advertised = [&b"127.0.0.1"[..], &[0, 0], &broker.port().to_be_bytes()].concat();
        if (is(Api::Metadata) || is(Api::FindCoordinator))
            && let Some(end) = after(&response, &advertised)
        {
            response[end - 2..end].copy_from_slice(&own.port().to_be_bytes());
        }
        if let Some(ledger) = ledger {
            ledger.lock().unwrap().follow(&request, &mut response);
        }
        let mut shared = shared.lock().unwrap();
        if let Some((_, edit)) = shared.edit.as_mut().filter(|(api, _)| is(*api)) {
            edit(&request, &mut response);
        }
        shared.served += response.len();
        drop(shared);
        write_frame(&mut client, &response)?;
    }
}

fn read_frame(stream: &mut TcpStream) -> io::Result<Vec<u8>> {
    let mut size = [0; 4];
    stream.read_exact(&mut size)?;
    let mut frame = vec![0; u32::from_be_bytes(size) as usize];
    stream.read_exact(&mut frame).map(|()| frame)
}

fn write_frame(stream: &mut TcpStream, frame: &[u8]) -> io::Result<()> {
    stream.set_nodelay(true)?;
    stream.write_all(&[&(frame.len() as u32).to_be_bytes()[..], frame].concat())
}
