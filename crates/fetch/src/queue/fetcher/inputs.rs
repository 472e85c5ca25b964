//! The folders that a job's attachments may lie in.

use std::path::PathBuf;
use std::sync::Arc;

use blobflow_storage::{Storage, as_url};

use super::objects::Objects;
use crate::base::Opener;

/// The user has named them as inputs. That allows no URL in a list to read them.
#[derive(Clone, Default)]
pub struct InputPlaces {
    pub(super) dirs: Arc<[PathBuf]>,
    objects: Option<Objects>,
}

impl InputPlaces {
    /// `places` are canonical paths, and folders in buckets. Listing the inputs reports a bad one.
    pub fn new(places: Vec<PathBuf>, storage: &Storage) -> Self {
        let (urls, dirs): (Vec<_>, Vec<_>) =
            places.into_iter().partition(|it| as_url(it).is_some());
        let urls: Vec<_> = urls.iter().map(|url| url.to_string_lossy().into_owned()).collect();
        let objects = (!urls.is_empty()).then(|| Objects::new(storage, &urls).ok()).flatten();
        Self { dirs: dirs.into(), objects }
    }

    pub(super) fn opener_for(&self, uri: &str) -> Option<&dyn Opener> {
        self.objects.as_ref().filter(|objects| objects.find(uri).is_ok()).map(|it| it as _)
    }
}
