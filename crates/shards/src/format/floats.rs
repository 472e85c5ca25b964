//! Writes floats in JSON as Python does. Arrow would write a list's id as `1.581282014565e12`.

use arrow_array::cast::AsArray;
use arrow_array::types::Float64Type;
use arrow_array::{Array, Float64Array};
use arrow_json::writer::{Encoder, EncoderFactory, EncoderOptions, NullableEncoder};
use arrow_schema::{ArrowError, FieldRef};

#[derive(Debug)]
pub(crate) struct PlainFloats;

impl EncoderFactory for PlainFloats {
    fn make_default_encoder<'a>(
        &self,
        _: &'a FieldRef,
        values: &'a dyn Array,
        _: &'a EncoderOptions,
    ) -> Result<Option<NullableEncoder<'a>>, ArrowError> {
        let encoder =
            |floats| NullableEncoder::new(Box::new(Floats(floats)), values.nulls().cloned());
        Ok(values.as_primitive_opt::<Float64Type>().map(encoder))
    }
}

struct Floats<'a>(&'a Float64Array);

impl Encoder for Floats<'_> {
    fn encode(&mut self, row: usize, out: &mut Vec<u8>) {
        // Memory takes every write, and NaN becomes null.
        let _ = serde_json::to_writer(out, &self.0.value(row));
    }
}
