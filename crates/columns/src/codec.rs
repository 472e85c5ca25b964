//! Encodes each row of some columns as one byte string, and decodes it again.

use std::sync::Arc;

use arrow_array::{ArrayRef, make_array};
use arrow_row::{RowConverter, Rows, SortField};
use arrow_schema::{ArrowError, DataType, FieldRef, Schema};

/// Encodes some columns of a schema. No row's bytes are a prefix of another's.
#[derive(Debug)]
pub struct Codec {
    /// Their indexes in the schema.
    pub columns: Vec<usize>,
    /// Each column's own type, and the one that it is encoded as.
    types: Vec<(DataType, DataType)>,
    converter: RowConverter,
}

impl Codec {
    /// A codec for these `columns` of `schema`.
    pub fn new(schema: &Schema, columns: Vec<usize>) -> Result<Self, ArrowError> {
        let types = columns.iter().map(|&column| schema.field(column).data_type());
        let types: Vec<_> = types.map(|own| (own.clone(), without_maps(own))).collect();
        let fields = types.iter().map(|(_, encoded)| SortField::new(encoded.clone()));
        Ok(Self { columns, converter: RowConverter::new(fields.collect())?, types })
    }

    /// Picks this codec's columns from `all` the schema's, and encodes them.
    pub fn pick(&self, all: &[ArrayRef]) -> Result<Rows, ArrowError> {
        self.encode(&self.columns.iter().map(|&column| all[column].clone()).collect::<Vec<_>>())
    }

    /// Encodes exactly this codec's columns.
    pub fn encode(&self, columns: &[ArrayRef]) -> Result<Rows, ArrowError> {
        let relabelled = columns.iter().zip(&self.types).map(|(column, (own, encoded))| {
            if own == encoded { Ok(column.clone()) } else { relabel(column, encoded) }
        });
        self.converter.convert_columns(&relabelled.collect::<Result<Vec<_>, _>>()?)
    }

    /// The columns of rows that it has encoded.
    pub fn decode<'a>(
        &self,
        rows: impl Iterator<Item = &'a [u8]>,
    ) -> Result<Vec<ArrayRef>, ArrowError> {
        let parser = self.converter.parser();
        let columns = self.converter.convert_rows(rows.map(|row| parser.parse(row)))?;
        columns.iter().zip(&self.types).map(|(column, (own, _))| relabel(column, own)).collect()
    }
}

/// Arrow's row format has no maps, but a map is laid out exactly as a list of its entries.
fn without_maps(own: &DataType) -> DataType {
    let inner = |field: &FieldRef| {
        Arc::new(field.as_ref().clone().with_data_type(without_maps(field.data_type())))
    };
    match own {
        DataType::Map(field, _) | DataType::List(field) => DataType::List(inner(field)),
        DataType::Struct(fields) => DataType::Struct(fields.iter().map(inner).collect()),
        other => other.clone(),
    }
}

/// Gives an array another type of the same layout.
fn relabel(array: &ArrayRef, to: &DataType) -> Result<ArrayRef, ArrowError> {
    if array.data_type() == to {
        return Ok(array.clone());
    }
    let fields = match to {
        DataType::Map(field, _) | DataType::List(field) => std::slice::from_ref(field),
        DataType::Struct(fields) => fields,
        _ => return Err(ArrowError::CastError(format!("{} is not {to}", array.data_type()))),
    };
    let data = array.to_data();
    let children = data.child_data().iter().zip(fields).map(|(child, field)| {
        relabel(&make_array(child.clone()), field.data_type()).map(|child| child.to_data())
    });
    let children = children.collect::<Result<_, _>>()?;
    data.into_builder().data_type(to.clone()).child_data(children).build().map(make_array)
}
