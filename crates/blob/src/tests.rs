use std::io::{self, Cursor, Write};

use bytes::Bytes;
use fastrand::Rng;

use super::*;

const LAYOUTS: [Layout; 3] = [Layout::Scalar, Layout::Array, Layout::Map];

fn random_value(random: &mut Rng, layout: Layout) -> BlobValue {
    let element = |random: &mut Rng| {
        let mut bytes = vec![0; random.choice([0, 1, 63, 64, 200]).unwrap()];
        random.fill(&mut bytes);
        (random.u8(..5) > 0).then(|| Bytes::from(bytes))
    };
    let count = random.usize(..4);
    match (random.u8(..8), layout) {
        (0, _) => BlobValue::Null,
        (1, _) => BlobValue::Placeholder,
        (_, Layout::Scalar) => BlobValue::Scalar(element(random).unwrap_or_default()),
        (_, Layout::Array) => BlobValue::Array((0..count).map(|_| element(random)).collect()),
        (_, Layout::Map) => {
            let keys = [Some("".into()), None, Some("ключ".into())];
            BlobValue::Map(keys.into_iter().take(count).map(|key| (key, element(random))).collect())
        }
    }
}

fn random_file(seed: u64, layout: Layout, most_rows: usize) -> (Vec<BlobValue>, Vec<u8>) {
    let mut random = Rng::with_seed(seed);
    let rows = random.usize(..most_rows);
    let values: Vec<_> = (0..rows).map(|_| random_value(&mut random, layout)).collect();
    let mut writer = BlobFileWriter::new(Vec::new());
    let places: Vec<_> = values.iter().map(|value| writer.append(value.clone()).unwrap()).collect();
    let file = writer.finish().unwrap();
    let mut reader = BlobFileReader::open(Cursor::new(&file)).unwrap();
    for (row, place) in places.into_iter().enumerate() {
        assert_eq!(reader.locate(row, layout).unwrap(), place);
        let found =
            place.map(|it| Bytes::copy_from_slice(&file[it.start as usize..it.end as usize]));
        assert_eq!(found, values[row]);
    }
    (values, file)
}

fn read_all(file: &[u8], layout: Layout) -> Result<Vec<BlobValue>, BlobError> {
    let mut reader = BlobFileReader::open(Cursor::new(file))?;
    let located = (0..reader.rows()).try_for_each(|row| reader.locate(row, layout).map(drop));
    let verified = reader.verify(layout);
    let values: Result<Vec<_>, _> =
        (0..reader.rows()).map(|row| reader.read(row, layout)).collect();
    assert_eq!(verified.is_ok(), values.is_ok());
    located.and(values)
}

#[test]
fn values_round_trip_in_every_layout() {
    for (seed, layout) in (0..30).zip(LAYOUTS.into_iter().cycle()) {
        let (values, file) = random_file(seed, layout, 1500);
        assert_eq!(read_all(&file, layout).unwrap(), values, "seed {seed}");
    }
}

#[test]
fn a_cut_or_flipped_file_never_gives_other_bytes() {
    let payloads = |values: &[BlobValue]| -> Vec<Bytes> {
        values.iter().flat_map(BlobValue::elements).cloned().collect()
    };
    for (seed, layout) in (0..24).zip(LAYOUTS.into_iter().cycle()) {
        let (values, file) = random_file(seed, layout, 6);
        let index_size = u32::from_le_bytes(file[file.len() - 5..][..4].try_into().unwrap());
        for at in 0..file.len() {
            assert!(read_all(&file[..at], layout).is_err(), "seed {seed}, cut at {at}");
            let mut flipped = file.clone();
            flipped[at] ^= 1 << (seed % 8);
            // The index has no CRC, so a flip there can turn a NULL into a placeholder.
            if let Ok(found) = read_all(&flipped, layout) {
                assert!(at >= file.len() - 5 - index_size as usize, "seed {seed}, flip at {at}");
                assert_eq!(payloads(&found), payloads(&values));
            }
        }
    }
}

#[test]
fn a_record_has_paimons_bytes() {
    let mut writer = BlobFileWriter::new(Vec::new());
    writer.append(BlobValue::Scalar("hi".into())).unwrap();
    writer.append(BlobValue::Null).unwrap();
    let record = [&[0xcf, 0x11, 0x4e, 0x58, b'h', b'i'][..], &18_i64.to_le_bytes()].concat();
    let crc = crc32fast::hash(&record).to_le_bytes();
    assert_eq!(writer.finish().unwrap(), [&record[..], &crc, &[36, 37, 2, 0, 0, 0, 1]].concat());
}

#[test]
fn a_known_crc_gives_the_same_file() {
    let elements = vec![Some(Bytes::from("memory")), None, Some(Bytes::from("spilled"))];
    let (mut plain, mut hashed) =
        (BlobFileWriter::new(Vec::new()), BlobFileWriter::new(Vec::new()));
    plain.append(BlobValue::Array(elements.clone())).unwrap();
    let appended = hashed.append_with(BlobValue::Array(elements), |bytes, record| {
        let crc = crc32fast::hash(&bytes);
        match bytes.len() {
            6 => record.put(bytes)?,
            length => record.copy_hashed(length as u64, crc, |out| out.write_all(&bytes))?,
        }
        Ok::<_, BlobError>(true)
    });
    appended.unwrap();
    assert_eq!(hashed.finish().unwrap(), plain.finish().unwrap());
}

#[test]
fn a_repeated_map_key_is_refused_and_a_failed_write_poisons_the_file() {
    struct FailsOnce(bool);
    impl Write for FailsOnce {
        fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
            let failed_before = std::mem::replace(&mut self.0, true);
            if failed_before { Ok(bytes.len()) } else { Err(io::ErrorKind::StorageFull.into()) }
        }
        fn flush(&mut self) -> io::Result<()> {
            Ok(())
        }
    }
    let mut writer = BlobFileWriter::new(FailsOnce(false));
    let twice = BlobValue::Map(vec![(Some("k".into()), None); 2]);
    assert!(matches!(writer.append(twice), Err(BlobError::Unrepresentable(_))));
    writer.append(BlobValue::Scalar("x".into())).unwrap();
    assert!(matches!(writer.flush(), Err(BlobError::Io(_))));
    assert!(matches!(writer.finish(), Err(BlobError::Corrupt(_))));
}

#[test]
fn descriptors_round_trip_in_both_versions_and_damage_is_refused() {
    let mut random = Rng::with_seed(1);
    for _ in 0..100 {
        let uri: String = (0..random.usize(..20)).map(|_| random.char(..)).collect();
        let length = random.bool().then(|| random.u64(..1 << 62));
        let descriptor = Descriptor::new(uri, random.u64(..1 << 62), length);
        let bytes = descriptor.to_bytes();
        assert_eq!(Descriptor::from_bytes(&bytes).unwrap(), descriptor);
        assert_eq!(Descriptor::from_bytes(&[&[1], &bytes[9..]].concat()).unwrap(), descriptor);
        assert!((0..bytes.len()).all(|end| Descriptor::from_bytes(&bytes[..end]).is_err()));
        for at in [0, 5, 12, bytes.len() - 9] {
            let mut damaged = bytes.clone();
            damaged[at] ^= 0x80;
            assert!(Descriptor::from_bytes(&damaged).is_err(), "byte {at}");
        }
    }
}
