//! The sizes of the parts of a multipart upload.

use std::io;

use bytesize::ByteSize;
use url::Url;

const USUAL_SIZE: u64 = 8 << 20;
/// The limit of S3 and of R2.
const MOST_PARTS: u32 = 10_000;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum PartSizes {
    /// Parts start at 8 MiB. After 16 GiB they double every thousand parts, so that a file can
    /// reach 4 TiB.
    #[default]
    Growing,
    Equal(u64),
}

impl PartSizes {
    pub(crate) fn parse(text: &str) -> Result<Self, ()> {
        let size = text.parse::<ByteSize>().map_err(drop)?.as_u64();
        (5 << 20..=5 << 30).contains(&size).then_some(Self::Equal(size)).ok_or(())
    }

    /// Chooses equal parts for Cloudflare R2, which requires all parts but the last to be of one
    /// size. R2 is recognized by its host name or by its region, `auto`.
    pub(crate) fn suited_to(endpoint: &Url, region: &str) -> Self {
        let host = endpoint.host_str().unwrap_or_default();
        let is_r2 = host.ends_with(".r2.cloudflarestorage.com") || region == "auto";
        if is_r2 { Self::Equal(USUAL_SIZE) } else { Self::Growing }
    }

    /// The size of a full part. The first has the index 0.
    pub fn of(self, index: u32) -> io::Result<u64> {
        match self {
            _ if index >= MOST_PARTS => Err(io::Error::other(
                "it would pass the store's limit of 10,000 parts; raise the storage option \
                 part_size",
            )),
            Self::Growing => Ok(USUAL_SIZE << (index / 1000).saturating_sub(1)),
            Self::Equal(size) => Ok(size),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Storage;

    /// Opening a bucket makes no request.
    fn sizes(endpoint: &str, region: &str) -> Vec<u64> {
        let storage = Storage::default().option("endpoint", endpoint).option("region", region);
        let sizes = storage.object("s3://a").unwrap().bucket.part_sizes();
        assert!(sizes.of(MOST_PARTS).unwrap_err().to_string().contains("part_size"));
        (0..MOST_PARTS).map(|index| sizes.of(index).unwrap()).collect()
    }

    #[test]
    fn parts_stay_within_s3s_limits_and_add_up_to_terabytes() {
        let sizes = sizes("http://127.0.0.1:1", "us-east-1");
        assert!(sizes.iter().all(|size| (5 << 20..=5 << 30).contains(size)));
        assert!(sizes[..2000].iter().all(|size| *size == USUAL_SIZE));
        assert!(sizes.iter().sum::<u64>() > 3 << 40);
    }

    #[test]
    fn r2_gets_parts_of_one_size() {
        for (endpoint, region) in
            [("account.eu.r2.cloudflarestorage.com", "us-east-1"), ("http://127.0.0.1:1", "auto")]
        {
            assert!(sizes(endpoint, region).iter().all(|size| *size == USUAL_SIZE), "{endpoint}");
        }
    }
}
