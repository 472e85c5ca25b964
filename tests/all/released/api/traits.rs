//! Users' implementations of the released traits. `Least` has only the required methods, and `Most`
//! also has those with a default.

use blobflow::fetch::{ByteRange, ByteStream, Opener, StreamError};
use blobflow::prelude::*;
use blobflow::runtime::{Route, State, StateStore};

use super::*;

#[derive(Clone, Debug)]
struct Least;
struct Most;

type Done<T = ()> = Result<T, TaskError>;

implements!(BTreeMap<String, u64>: State);
implements!(Box<dyn StateStore>: Debug + Send + Sync);
implements!(Box<dyn Opener>: Send + Sync);

#[async_trait]
impl Source for Least {
    type Item = u8;
    type Position = u64;
    async fn open(&mut self, _: &TaskContext, _: Option<u64>) -> Done { unreachable!() }
    async fn next(&mut self) -> Done<Option<Vec<u8>>> { unreachable!() }
    fn position(&self) -> u64 { unreachable!() }
}

#[async_trait]
impl Operator for Least {
    type In = u8;
    type Out = u16;
    async fn process(&mut self, _: Vec<u8>) -> Done<Vec<u16>> { unreachable!() }
}

#[async_trait]
impl Operator for Most {
    type In = u8;
    type Out = u16;
    async fn process(&mut self, _: Vec<u8>) -> Done<Vec<u16>> { unreachable!() }
    async fn open(&mut self, _: &TaskContext, _: &Saved) -> Done { unreachable!() }
    fn save(&mut self, _: &mut Snapshot) -> Done { unreachable!() }
    fn load(&self) -> Load { unreachable!() }
    async fn ready(&mut self) { unreachable!() }
    async fn advance(&mut self) -> Done<Vec<u16>> { unreachable!() }
    async fn finish(&mut self) -> Done<Vec<u16>> { unreachable!() }
}

#[async_trait]
impl Sink for Least {
    type Writer = Self;
    async fn writer(&mut self, _: &TaskContext, _: &Saved) -> Done<Self> { unreachable!() }
    async fn commit(&mut self, _: u64, _: Vec<String>) -> Done { unreachable!() }
}

#[async_trait]
impl Sink for Most {
    type Writer = Self;
    async fn writer(&mut self, _: &TaskContext, _: &Saved) -> Done<Self> { unreachable!() }
    async fn commit(&mut self, _: u64, _: Vec<String>) -> Done { unreachable!() }
    async fn open(&mut self, _: &Recovery) -> Done { unreachable!() }
    fn save(&mut self, _: &mut Snapshot) -> Done { unreachable!() }
}

#[async_trait]
impl SinkWriter for Least {
    type In = u8;
    type Sealed = String;
    async fn write(&mut self, _: Vec<u8>) -> Done { unreachable!() }
    async fn seal(&mut self, _: &mut Snapshot) -> Done<Vec<String>> { unreachable!() }
}

#[async_trait]
impl SinkWriter for Most {
    type In = u8;
    type Sealed = String;
    async fn write(&mut self, _: Vec<u8>) -> Done { unreachable!() }
    async fn seal(&mut self, _: &mut Snapshot) -> Done<Vec<String>> { unreachable!() }
    fn load(&self) -> Load { unreachable!() }
    async fn ready(&mut self) { unreachable!() }
    async fn advance(&mut self) -> Done { unreachable!() }
    async fn finish(&mut self) -> Done { unreachable!() }
}

impl Route<u8> for Least {
    fn route(&mut self, _: usize, _: Vec<u8>, _: &mut [Vec<u8>]) -> Done { unreachable!() }
}

#[async_trait]
impl StateStore for Least {
    async fn list(&self) -> io::Result<Vec<String>> { unreachable!() }
    async fn get(&self, _: &str) -> io::Result<Vec<u8>> { unreachable!() }
    async fn put(&self, _: &str, _: Vec<u8>) -> io::Result<()> { unreachable!() }
    async fn delete(&self, _: &str) -> io::Result<()> { unreachable!() }
}

#[async_trait]
impl Opener for Least {
    async fn open(&self, _: &str, _: Option<ByteRange>) -> Result<Box<dyn ByteStream>, StreamError> { unreachable!() }
}

#[async_trait]
impl ByteStream for Least {
    async fn chunk(&mut self) -> Result<Option<Bytes>, StreamError> { unreachable!() }
}

#[async_trait]
impl ByteStream for Most {
    async fn chunk(&mut self) -> Result<Option<Bytes>, StreamError> { unreachable!() }
    fn declared_length(&self) -> Option<u64> { unreachable!() }
    async fn close(&mut self) -> Result<(), StreamError> { unreachable!() }
}
