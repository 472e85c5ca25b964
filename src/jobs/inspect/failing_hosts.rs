//! Counts the dead links in an error column by the host of their URL.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};

use arrow_array::{Array, ArrayRef, StringArray};
use arrow_schema::{ArrowError, Field};
use blobflow_blob::{BlobValue, ErrorLine};
use blobflow_fetch::{ColumnReader, Element, Location, Reason};
use url::{Position, Url};

/// At this many hosts, the half with the fewest failures is forgotten. That bounds the memory, and
/// makes a count a lower bound.
const MOST_HOSTS: usize = 200_000;

/// One host's failures, by reason.
pub(crate) type Reasons = BTreeMap<&'static str, u64>;

#[derive(Default)]
pub(crate) struct FailingHosts(HashMap<String, Reasons>);

impl FailingHosts {
    /// Counts each line of `errors` against the URL in the same row. A filter is no failure.
    pub(crate) fn add(&mut self, urls: &ArrayRef, errors: &StringArray) -> Result<(), ArrowError> {
        let has_failed = arrow_array::BooleanArray::from_unary(errors, |text| !text.is_empty());
        let failed = links_in(&arrow_select::filter::filter(urls, &has_failed)?)?;
        for (links, text) in failed.iter().zip(errors.iter().flatten().filter(|it| !it.is_empty()))
        {
            let by_label: HashMap<_, _> =
                links.elements().map(|link| (link.label.as_deref(), link)).collect();
            for line in ErrorLine::all_in(text) {
                if let Some(reason) = Reason::ALL.iter().find(|it| it.as_str() == line.code)
                    && !reason.is_filter()
                    && let Some(url) = by_label.get(&line.label).and_then(|link| url_of(link))
                {
                    let reasons = self.0.entry(host_of(&url).to_owned()).or_default();
                    *reasons.entry(reason.as_str()).or_default() += 1;
                }
            }
        }
        if self.0.len() >= MOST_HOSTS {
            self.0 = std::mem::take(self).worst(MOST_HOSTS / 2).into_iter().collect();
        }
        Ok(())
    }

    /// The ten hosts with the most failures, and how many each has.
    pub(crate) fn worst_totals(self) -> BTreeMap<String, u64> {
        self.worst(10).into_iter().map(|(host, reasons)| (host, reasons.values().sum())).collect()
    }

    /// The `count` hosts with the most failures, worst first.
    pub(crate) fn worst(self, count: usize) -> Vec<(String, Reasons)> {
        let mut hosts: Vec<_> = self.0.into_iter().collect();
        hosts.sort_by_cached_key(|(host, reasons)| {
            (Reverse(reasons.values().sum::<u64>()), host.clone())
        });
        hosts.truncate(count);
        hosts
    }
}

/// Each row's links, or no rows if the column holds neither URLs nor descriptors.
pub(crate) fn links_in(urls: &ArrayRef) -> Result<Vec<BlobValue<Element>>, ArrowError> {
    let field = Field::new("", urls.data_type().clone(), true);
    ColumnReader::new(&field, &field, false).map_or(Ok(Vec::new()), |reader| reader.read(urls))
}

/// The link as a URL, if it is one and has a host.
pub(crate) fn url_of(link: &Element) -> Option<Url> {
    let text = match &link.location {
        Location::Url(text) => text,
        Location::Descriptor(descriptor) => descriptor.uri(),
        _ => return None,
    };
    Url::parse(text).ok().filter(Url::has_host)
}

/// The host and port, without credentials.
pub(crate) fn host_of(url: &Url) -> &str {
    &url[Position::BeforeHost..Position::AfterPort]
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use arrow_array::builder::{ListBuilder, StringBuilder};

    use super::*;

    #[test]
    fn only_the_element_that_failed_counts_against_its_host() {
        let mut urls = ListBuilder::new(StringBuilder::new());
        urls.append_value([Some("http://good/0")]);
        urls.append_value(
            ["http://good/1", "http://me:pw@Bad:81/2", "http://good/3", "?"].map(Some),
        );
        let errors = [None, Some("[1] dns: x\n[2] filtered: y\n[3] invalid_uri: z")];
        let mut hosts = FailingHosts::default();
        hosts.add(&(Arc::new(urls.finish()) as _), &errors.into_iter().collect()).unwrap();
        assert_eq!(hosts.worst(9), [("bad:81".to_owned(), [("dns", 1)].into())]);
    }

    #[test]
    fn the_worst_host_survives_any_number_of_others() {
        let others = (0..MOST_HOSTS).map(|n| format!("http://h{n}"));
        let urls = StringArray::from_iter_values(others.chain(vec!["http://worst".to_owned(); 2]));
        let errors = StringArray::from(vec!["dns: x"; urls.len()]);
        let mut hosts = FailingHosts::default();
        hosts.add(&(Arc::new(urls) as _), &errors).unwrap();
        assert!(hosts.0.len() < MOST_HOSTS);
        assert_eq!(hosts.worst(1), [("worst".to_owned(), [("dns", 2)].into())]);
    }
}
