//! Changes the types at the leaves of a schema, which are Parquet's columns.

use std::sync::Arc;

use arrow_schema::{DataType, FieldRef, Schema};

/// Calls `change` with each leaf's index among the Parquet columns, and its type.
pub(super) fn map_leaves(
    schema: &Schema,
    mut change: impl FnMut(usize, &DataType) -> DataType,
) -> Schema {
    let mut leaves = 0;
    let mut change_next = |data_type: &DataType| {
        leaves += 1;
        change(leaves - 1, data_type)
    };
    let fields = schema.fields().iter().map(|field| map_field(field, &mut change_next));
    Schema::new(fields.collect::<Vec<_>>())
}

fn map_field(field: &FieldRef, change: &mut dyn FnMut(&DataType) -> DataType) -> FieldRef {
    use DataType::*;
    let data_type = match field.data_type() {
        List(item) => List(map_field(item, change)),
        LargeList(item) => LargeList(map_field(item, change)),
        ListView(item) => ListView(map_field(item, change)),
        LargeListView(item) => LargeListView(map_field(item, change)),
        FixedSizeList(item, size) => FixedSizeList(map_field(item, change), *size),
        Map(entries, sorted) => Map(map_field(entries, change), *sorted),
        Struct(fields) => Struct(fields.iter().map(|field| map_field(field, change)).collect()),
        leaf => change(leaf),
    };
    Arc::new(field.as_ref().clone().with_data_type(data_type))
}

pub(super) fn without_dictionaries(schema: &Schema) -> Schema {
    map_leaves(schema, |_, data_type| match data_type {
        DataType::Dictionary(_, values) => values.as_ref().clone(),
        plain => plain.clone(),
    })
}

/// With text and bytes as views, which point into a page and copy nothing.
pub(super) fn with_views(schema: &Schema) -> Schema {
    map_leaves(schema, |_, data_type| match data_type {
        DataType::Utf8 | DataType::LargeUtf8 => DataType::Utf8View,
        DataType::Binary | DataType::LargeBinary => DataType::BinaryView,
        other => other.clone(),
    })
}
