//! Lists of lengths, stored as zigzag varints of their differences.

use super::BlobError;

pub(super) fn encode(lengths: &[i64]) -> Vec<u8> {
    let (mut bytes, mut last) = (Vec::with_capacity(lengths.len() * 2), 0_i64);
    for &length in lengths {
        let delta = length.wrapping_sub(last);
        let mut zigzag = ((delta << 1) ^ (delta >> 63)).cast_unsigned();
        while zigzag >= 0x80 {
            bytes.push(zigzag as u8 | 0x80);
            zigzag >>= 7;
        }
        bytes.push(zigzag as u8);
        last = length;
    }
    bytes
}

pub(super) fn decode(bytes: &[u8]) -> Result<Vec<i64>, BlobError> {
    let mut last = 0_i64;
    let varints = bytes.split_inclusive(|byte| *byte < 0x80).map(|varint| {
        if varint.len() > 10 || varint.last() >= Some(&0x80) {
            return Err(BlobError::Corrupt("an index holds a broken number"));
        }
        let zigzag = varint.iter().rev().fold(0, |sum, byte| sum << 7 | u64::from(byte & 0x7f));
        last = last.wrapping_add((zigzag >> 1).cast_signed() ^ -(zigzag & 1).cast_signed());
        Ok(last)
    });
    varints.collect()
}
