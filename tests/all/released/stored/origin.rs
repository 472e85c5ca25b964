//! A loopback proxy that serves the objects itself, so that stored URLs hold no port.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};

use crate::support::Cell;

pub fn url(object: u32) -> String {
    format!("http://origin.test/{object}.jpg")
}

pub fn body(object: u32) -> String {
    format!("object {object}")
}

pub fn bodies(objects: impl IntoIterator<Item = u32>) -> Vec<Cell> {
    objects.into_iter().map(|object| Cell::Bytes(body(object).into())).collect()
}

/// One white pixel.
const GIF: &[u8] =
    b"GIF89a\x01\0\x01\0\x80\0\0\xff\xff\xff\0\0\0,\0\0\0\0\x01\0\x01\0\0\x02\x02D\x01\0;";

#[derive(Clone, Copy)]
pub enum Answer {
    Body,
    #[cfg_attr(not(feature = "image"), allow(dead_code))]
    Image,
    NotFound,
    Never,
}

#[derive(Default)]
struct Record {
    answers: BTreeMap<u32, Answer>,
    requests: Vec<u32>,
}

pub struct Origin {
    pub proxy: String,
    record: Arc<Mutex<Record>>,
}

impl Origin {
    pub async fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let proxy = format!("http://{}", listener.local_addr().unwrap());
        let record = Arc::<Mutex<Record>>::default();
        let shared = record.clone();
        tokio::spawn(async move {
            while let Ok((socket, _)) = listener.accept().await {
                tokio::spawn(serve(socket, shared.clone()));
            }
        });
        Self { proxy, record }
    }

    pub fn answer(&self, objects: impl IntoIterator<Item = u32>, answer: Answer) {
        self.record.lock().unwrap().answers.extend(objects.into_iter().map(|it| (it, answer)));
    }

    /// The objects that were asked for, in order of arrival.
    pub fn requests(&self) -> Vec<u32> {
        self.record.lock().unwrap().requests.clone()
    }

    pub fn sorted_requests(&self) -> Vec<u32> {
        let mut requests = self.requests();
        requests.sort_unstable();
        requests
    }
}

async fn serve(socket: TcpStream, record: Arc<Mutex<Record>>) -> std::io::Result<()> {
    let mut lines = BufReader::new(socket).lines();
    while let Some(request) = lines.next_line().await? {
        while lines.next_line().await?.is_some_and(|header| !header.is_empty()) {}
        let name = request.strip_prefix("GET http://origin.test/").unwrap();
        let object = name.split('.').next().unwrap().parse().unwrap();
        let answer = {
            let mut record = record.lock().unwrap();
            record.requests.push(object);
            record.answers.get(&object).copied().unwrap_or(Answer::Body)
        };
        let (status, body) = match answer {
            Answer::Body => ("200 OK", body(object).into_bytes()),
            Answer::Image => ("200 OK", GIF.to_vec()),
            Answer::NotFound => ("404 Not Found", Vec::new()),
            Answer::Never => continue,
        };
        let head = format!("HTTP/1.1 {status}\r\nContent-Length: {}\r\n\r\n", body.len());
        lines.get_mut().write_all(&[head.into_bytes(), body].concat()).await?;
    }
    Ok(())
}
