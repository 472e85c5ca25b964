//! A shared store and a backend for keyed state, both in memory.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use blobflow_runtime::{SortedStore, StateBackend, StateDir, StateStore, async_trait};

/// Counts the bytes that pass. Clones share their objects.
#[derive(Clone, Debug, Default)]
pub struct Bucket {
    objects: Arc<Mutex<BTreeMap<String, Vec<u8>>>>,
    read: Arc<AtomicUsize>,
    written: Arc<AtomicUsize>,
}

impl Bucket {
    pub fn dir(&self) -> StateDir {
        StateDir::shared("bucket://state", self.clone())
    }

    pub fn size(&self) -> usize {
        self.objects.lock().unwrap().values().map(Vec::len).sum()
    }

    /// The bytes read and written since the last call.
    pub fn traffic(&self) -> (usize, usize) {
        (self.read.swap(0, Ordering::Relaxed), self.written.swap(0, Ordering::Relaxed))
    }
}

#[async_trait]
impl StateStore for Bucket {
    async fn list(&self) -> io::Result<Vec<String>> {
        Ok(self.objects.lock().unwrap().keys().cloned().collect())
    }

    async fn get(&self, name: &str) -> io::Result<Vec<u8>> {
        let bytes =
            self.objects.lock().unwrap().get(name).cloned().ok_or(io::ErrorKind::NotFound)?;
        self.read.fetch_add(bytes.len(), Ordering::Relaxed);
        Ok(bytes)
    }

    async fn put(&self, name: &str, bytes: Vec<u8>) -> io::Result<()> {
        self.written.fetch_add(bytes.len(), Ordering::Relaxed);
        self.objects.lock().unwrap().insert(name.into(), bytes);
        Ok(())
    }

    async fn delete(&self, name: &str) -> io::Result<()> {
        self.objects.lock().unwrap().remove(name);
        Ok(())
    }
}

/// Evicts whenever a task has more than this many keys.
#[derive(Debug)]
pub struct FewKeys(pub usize);

impl StateBackend for FewKeys {
    fn cached_keys(&self) -> usize {
        self.0
    }

    fn create(&self, _: &Path) -> io::Result<Arc<dyn SortedStore>> {
        Ok(Arc::new(Rows::default()))
    }
}

#[derive(Default)]
struct Rows(Mutex<BTreeMap<Vec<u8>, Vec<u8>>>);

impl SortedStore for Rows {
    fn get(&self, key: &[u8]) -> io::Result<Option<Vec<u8>>> {
        Ok(self.0.lock().unwrap().get(key).cloned())
    }

    fn write(&self, changes: Vec<(Vec<u8>, Option<Vec<u8>>)>) -> io::Result<()> {
        assert!(changes.is_sorted_by(|one, next| one.0 < next.0));
        let mut rows = self.0.lock().unwrap();
        for (key, value) in changes {
            match value {
                Some(value) => rows.insert(key, value),
                None => rows.remove(&key),
            };
        }
        Ok(())
    }

    fn scan(&self, start: &[u8], limit: usize) -> io::Result<Vec<(Vec<u8>, Vec<u8>)>> {
        let rows = self.0.lock().unwrap();
        Ok(rows.range(start.to_vec()..).take(limit).map(|(k, v)| (k.clone(), v.clone())).collect())
    }
}
