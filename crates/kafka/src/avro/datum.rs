//! Writes an Avro datum as JSON.
//!
//! `apache_avro`'s own decoder reads a record that is cut short as nulls, and reserves memory for
//! whatever length a damaged one claims, which can abort the process.

use std::fmt::{Debug, Display};

use apache_avro::{BigDecimal, Decimal, Schema, Uuid};
use arrow_array::temporal_conversions as time;
use base64::prelude::{BASE64_STANDARD, Engine};

use super::schema::{IS_UUID, WriterSchema};

/// A type can contain itself.
const DEEPEST: usize = 100;
/// Nulls take no bytes, so a short record can claim any number of them.
const LARGEST_JSON: usize = 64 << 20;
const MOST_DIGITS: usize = 1000;

type Problem = &'static str;

pub(super) fn to_json(schema: &WriterSchema, datum: &[u8]) -> Result<String, Problem> {
    let mut reader = Reader { schema, rest: datum, json: String::with_capacity(2 * datum.len()) };
    reader.value(&schema.root, 0)?;
    if reader.rest.is_empty() { Ok(reader.json) } else { Err("bytes are left over") }
}

struct Reader<'a> {
    schema: &'a WriterSchema,
    rest: &'a [u8],
    json: String,
}

impl<'a> Reader<'a> {
    fn value(&mut self, schema: &'a Schema, depth: usize) -> Result<(), Problem> {
        if depth > DEEPEST || self.json.len() > LARGEST_JSON {
            return Err("it is nested too deeply, or is over 64 MiB as JSON");
        }
        let json = match self.schema.resolve(schema) {
            Schema::Record(record) => {
                self.json.push('{');
                for field in &record.fields {
                    self.json += &quoted(&field.name);
                    self.json.push(':');
                    self.value(&field.schema, depth + 1)?;
                    self.json.push(',');
                }
                self.close('}');
                return Ok(());
            }
            Schema::Array(array) => return self.blocks(&array.items, false, depth),
            Schema::Map(map) => return self.blocks(&map.types, true, depth),
            Schema::Union(union) => {
                let variant = self.one_of(union.variants())?;
                return self.value(variant, depth + 1);
            }
            scalar => self.scalar(scalar)?,
        };
        self.json += &json;
        Ok(())
    }

    fn scalar(&mut self, schema: &'a Schema) -> Result<String, Problem> {
        Ok(match schema {
            Schema::Null => "null".into(),
            Schema::Boolean => match self.array()? {
                [0] => "false".into(),
                [1] => "true".into(),
                _ => return Err("a boolean is neither 0 nor 1"),
            },
            Schema::Int => self.int()?.to_string(),
            Schema::Long => self.long()?.to_string(),
            Schema::Float => float(f32::from_le_bytes(self.array()?)),
            Schema::Double => float(f64::from_le_bytes(self.array()?)),
            Schema::String => self.text()?,
            Schema::Enum(all) => quoted(self.one_of(&all.symbols)?),
            Schema::Bytes => quoted(&BASE64_STANDARD.encode(self.bytes()?)),
            Schema::Fixed(fixed) => {
                let bytes = self.take(fixed.size)?;
                let is_uuid = fixed.attributes.get(IS_UUID).is_some_and(|it| *it == true);
                let uuid = Uuid::from_slice(bytes).ok().filter(|_| is_uuid);
                quoted(&uuid.map_or_else(|| BASE64_STANDARD.encode(bytes), |it| it.to_string()))
            }
            Schema::Decimal(decimal) => {
                let bytes = match self.schema.resolve(&decimal.inner) {
                    Schema::Fixed(fixed) => self.take(fixed.size)?,
                    _ => self.bytes()?,
                };
                if bytes.len().max(decimal.scale) > MOST_DIGITS {
                    return Err("a decimal is too long");
                }
                let number = BigDecimal::new(Decimal::from(bytes).into(), decimal.scale as i64);
                quoted(&number.to_plain_string())
            }
            Schema::Date => moment(time::date32_to_datetime(self.int()?).map(|it| it.date()), "")?,
            Schema::TimeMillis => time_of_day(i64::from(self.int()?) * 1000)?,
            Schema::TimeMicros => time_of_day(self.long()?)?,
            Schema::TimestampMillis => moment(time::timestamp_ms_to_datetime(self.long()?), "Z")?,
            Schema::TimestampMicros => moment(time::timestamp_us_to_datetime(self.long()?), "Z")?,
            Schema::TimestampNanos => moment(time::timestamp_ns_to_datetime(self.long()?), "Z")?,
            Schema::LocalTimestampMillis => {
                moment(time::timestamp_ms_to_datetime(self.long()?), "")?
            }
            Schema::LocalTimestampMicros => {
                moment(time::timestamp_us_to_datetime(self.long()?), "")?
            }
            Schema::LocalTimestampNanos => {
                moment(time::timestamp_ns_to_datetime(self.long()?), "")?
            }
            _ => return Err("the schema names a type that it does not define"),
        })
    }

    /// The items of an array or a map.
    fn blocks(&mut self, item: &'a Schema, is_map: bool, depth: usize) -> Result<(), Problem> {
        self.json.push(if is_map { '{' } else { '[' });
        loop {
            let count = self.long()?;
            match count {
                0 => break,
                // The block's size in bytes follows.
                ..0 => drop(self.long()?),
                _ => {}
            }
            for _ in 0..count.unsigned_abs() {
                if is_map {
                    let key = self.text()?;
                    self.json.extend([&*key, ":"]);
                }
                self.value(item, depth + 1)?;
                self.json.push(',');
            }
        }
        self.close(if is_map { '}' } else { ']' });
        Ok(())
    }

    fn close(&mut self, bracket: char) {
        if self.json.ends_with(',') {
            self.json.pop();
        }
        self.json.push(bracket);
    }

    fn one_of<T>(&mut self, all: &'a [T]) -> Result<&'a T, Problem> {
        let index = usize::try_from(self.long()?).ok();
        index.and_then(|it| all.get(it)).ok_or("a union or an enum has no such member")
    }

    fn text(&mut self) -> Result<String, Problem> {
        str::from_utf8(self.bytes()?).map(quoted).map_err(|_| "a string is not UTF-8")
    }

    fn bytes(&mut self) -> Result<&'a [u8], Problem> {
        let length = usize::try_from(self.long()?).map_err(|_| "a length is negative")?;
        self.take(length)
    }

    fn int(&mut self) -> Result<i32, Problem> {
        self.long()?.try_into().map_err(|_| "an int is too large")
    }

    /// Seven bits in each byte, with the sign in the lowest.
    fn long(&mut self) -> Result<i64, Problem> {
        let mut bits = 0_u64;
        for shift in (0..64).step_by(7) {
            let [byte] = self.array()?;
            bits |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Ok((bits >> 1).cast_signed() ^ -(bits & 1).cast_signed());
            }
        }
        Err("a number is too long")
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N], Problem> {
        self.take(N)?.try_into().map_err(|_| "it ends too early")
    }

    fn take(&mut self, length: usize) -> Result<&'a [u8], Problem> {
        self.rest.split_off(..length).ok_or("it ends too early")
    }
}

fn quoted(text: &str) -> String {
    serde_json::to_string(text).unwrap_or_default()
}

/// JSON has no numbers for NaN and the infinities, so those are text.
fn float(number: impl Copy + Debug + Display + Into<f64>) -> String {
    if number.into().is_finite() { format!("{number:?}") } else { format!("\"{number}\"") }
}

fn time_of_day(micros: i64) -> Result<String, Problem> {
    let is_in_day = (0..time::MICROSECONDS_IN_DAY).contains(&micros);
    moment(is_in_day.then(|| time::time64us_to_time(micros)).flatten(), "")
}

/// chrono's `Debug` is ISO 8601.
fn moment(time: Option<impl Debug>, zone: &str) -> Result<String, Problem> {
    time.map(|time| format!("\"{time:?}{zone}\"")).ok_or("a date or a time is out of range")
}

#[cfg(test)]
mod tests {
    use apache_avro::types::Value as Avro;
    use serde_json::{Value, json};

    use super::*;

    fn decode(schema: &Value, datum: &[u8]) -> Result<String, Problem> {
        to_json(&WriterSchema::parse(&schema.to_string(), &[]).unwrap(), datum)
    }

    fn logical(base: &str, name: &str) -> Value {
        json!({"type": base, "logicalType": name})
    }

    #[test]
    fn every_type_that_apache_avro_writes_is_read_and_no_part_of_one_is() {
        let id = "123e4567-e89b-12d3-a456-426614174000";
        let decimal =
            json!({"type": "bytes", "logicalType": "decimal", "precision": 9, "scale": 2});
        let colours = json!({"type": "enum", "name": "Colour", "symbols": ["RED", "BLUE"]});
        let map = Avro::Map([("k\"".to_owned(), Avro::Long(1))].into());
        let cases = [
            (json!("boolean"), Avro::Boolean(true), json!(true)),
            (json!("int"), Avro::Int(-65), json!(-65)),
            (json!("long"), Avro::Long(i64::MIN), json!(i64::MIN)),
            (json!("float"), Avro::Float(0.1), json!(0.1)),
            (json!("double"), Avro::Double(1e300), json!(1e300)),
            (json!("double"), Avro::Double(f64::NAN), json!("NaN")),
            (json!("string"), Avro::String("é\n,".into()), json!("é\n,")),
            (json!("bytes"), Avro::Bytes(vec![0, 255]), json!("AP8=")),
            (colours, Avro::Enum(1, "BLUE".into()), json!("BLUE")),
            (json!(["null", "int"]), Avro::Union(1, Avro::Int(3).into()), json!(3)),
            (json!(["null", "int"]), Avro::Union(0, Avro::Null.into()), json!(null)),
            (json!({"type": "array", "items": "int"}), Avro::Array(vec![]), json!([])),
            (json!({"type": "map", "values": "long"}), map, json!({"k\"": 1})),
            (decimal, Avro::Decimal([0xff, 0x85].into()), json!("-1.23")),
            (logical("string", "uuid"), Avro::Uuid(id.parse().unwrap()), json!(id)),
            (logical("int", "date"), Avro::Date(365), json!("1971-01-01")),
            (logical("int", "time-millis"), Avro::TimeMillis(1500), json!("00:00:01.500")),
            (
                logical("long", "timestamp-millis"),
                Avro::TimestampMillis(-1),
                json!("1969-12-31T23:59:59.999Z"),
            ),
            (
                logical("long", "local-timestamp-micros"),
                Avro::LocalTimestampMicros(1),
                json!("1970-01-01T00:00:00.000001"),
            ),
        ];
        for (schema, value, expected) in cases {
            let datum =
                apache_avro::to_avro_datum(&Schema::parse(&schema).unwrap(), value).unwrap();
            let json = decode(&schema, &datum).unwrap();
            assert_eq!(serde_json::from_str::<Value>(&json).unwrap(), expected);
            assert!(
                (0..datum.len()).all(|end| decode(&schema, &datum[..end]).is_err()),
                "{schema}"
            );
            assert!(decode(&schema, &[&datum[..], &[0]].concat()).is_err(), "{schema}");
        }
    }

    #[test]
    fn named_types_odd_defaults_and_sized_blocks_are_read() {
        let uuid = json!({"type": "fixed", "name": "Id", "size": 16, "logicalType": "uuid"});
        let schema = json!({"type": "record", "name": "Pair", "namespace": "a.b", "aliases": ["?"],
            "fields": [
                {"name": "first", "type": uuid, "default": null},
                {"name": "rest", "type": {"type": "array", "items": "Id"}},
            ]
        });
        let datum = [&[0; 16][..], &[1, 32], &[255; 16], &[0]].concat();
        let expected = format!(r#"{{"first":"{}","rest":["{}"]}}"#, Uuid::nil(), Uuid::max());
        assert_eq!(decode(&schema, &datum).unwrap(), expected);
    }

    #[test]
    fn damaged_records_take_bounded_memory_and_stack() {
        let huge = [0xfe, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0x7f];
        let next = json!([{"name": "next", "type": ["null", "Node"]}]);
        let list = json!({"type": "record", "name": "Node", "fields": next});
        assert_eq!(decode(&list, &[2, 0]).unwrap(), r#"{"next":{"next":null}}"#);
        assert!(decode(&list, &[2; 100_000]).unwrap_err().contains("too deeply"));
        let fields = json!([{"name": "n".repeat(10_000), "type": "null"}]);
        let empty = json!({"type": "record", "name": "Empty", "fields": fields});
        let nulls = json!({"type": "array", "items": empty});
        assert!(decode(&nulls, &huge).unwrap_err().contains("64 MiB"));
        let times = ["time-micros", "timestamp-millis"].map(|name| logical("long", name));
        for schema in [json!("string"), json!("int"), json!(["null"])].iter().chain(&times) {
            assert!(decode(schema, &huge).is_err(), "{schema}");
        }
        assert!(decode(&logical("int", "date"), &[0xfe, 0xff, 0xff, 0xff, 0x0f]).is_err());
    }
}
