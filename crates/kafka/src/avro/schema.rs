//! The schema with which a record was written.

use std::collections::HashMap;

use apache_avro::Schema;
use apache_avro::schema::Name;
use serde_json::Value;

/// Takes the place of `logicalType` for a UUID, so that the parser keeps text and bytes apart.
pub(super) const IS_UUID: &str = "isUuid";

pub(super) struct WriterSchema {
    pub root: Schema,
    named: HashMap<Name, Schema>,
}

impl WriterSchema {
    /// `references` define the types that `text` only names.
    pub fn parse(text: &str, references: &[String]) -> Result<Self, String> {
        let plain = |text: &str| {
            let mut json = serde_json::from_str(text).map_err(|it| it.to_string())?;
            simplify(&mut json);
            Ok(json.to_string())
        };
        let references = references.iter().map(|it| plain(it));
        let references = references.collect::<Result<Vec<_>, String>>()?;
        let (root, others) =
            Schema::parse_str_with_list(&plain(text)?, references).map_err(|it| it.to_string())?;
        let mut named = HashMap::new();
        others.iter().chain([&root]).for_each(|schema| collect_names(schema, &mut named));
        Ok(Self { root, named })
    }

    /// The definition, if `schema` is only a name.
    pub fn resolve<'a>(&'a self, schema: &'a Schema) -> &'a Schema {
        match schema {
            Schema::Ref { name } => self.named.get(name).unwrap_or(schema),
            _ => schema,
        }
    }

    /// A record in JSON whose values have the kinds that decoded ones have, and from which the
    /// columns can be learned.
    pub fn example(&self) -> String {
        self.example_of(&self.root, 0)
    }

    fn example_of(&self, schema: &Schema, depth: usize) -> String {
        let inner = |schema| self.example_of(schema, depth + 1);
        match self.resolve(schema) {
            Schema::Null => "null".into(),
            Schema::Boolean => "true".into(),
            Schema::Int | Schema::Long => "0".into(),
            Schema::Float | Schema::Double => "0.5".into(),
            // All that lies deeper than a column's items is kept as JSON.
            Schema::Record(_) | Schema::Array(_) | Schema::Map(_) if depth > 1 => "[]".into(),
            Schema::Array(array) => format!("[{}]", inner(&array.items)),
            Schema::Map(map) => format!("{{\"\":{}}}", inner(&map.types)),
            Schema::Record(record) => {
                let fields = record.fields.iter();
                let members = fields.map(|it| format!("{:?}:{}", it.name, inner(&it.schema)));
                format!("{{{}}}", Vec::from_iter(members).join(","))
            }
            Schema::Union(union) => {
                let mut kinds = union.variants().iter().filter(|it| !matches!(it, Schema::Null));
                match (kinds.next(), kinds.next()) {
                    (Some(only), None) => self.example_of(only, depth),
                    _ => "\"\"".into(),
                }
            }
            _ => "\"\"".into(),
        }
    }
}

/// Removes what does not change a datum's bytes. The parser refuses defaults that registries take,
/// panics on an odd alias, and forgets the names of some logical types.
fn simplify(json: &mut Value) {
    match json {
        Value::Array(items) => items.iter_mut().for_each(simplify),
        Value::Object(members) => {
            members.retain(|key, _| key != "default" && key != "aliases");
            let logical = members.get("logicalType").and_then(Value::as_str);
            if let Some(name @ ("uuid" | "duration" | "big-decimal")) = logical {
                members.insert(IS_UUID.to_owned(), (name == "uuid").into());
                members.remove("logicalType");
            }
            members.values_mut().for_each(simplify);
        }
        _ => {}
    }
}

fn collect_names(schema: &Schema, named: &mut HashMap<Name, Schema>) {
    let name = match schema {
        Schema::Record(record) => {
            record.fields.iter().for_each(|field| collect_names(&field.schema, named));
            Some(&record.name)
        }
        Schema::Enum(_) | Schema::Fixed(_) => schema.name(),
        Schema::Decimal(decimal) => decimal.inner.name(),
        Schema::Array(array) => return collect_names(&array.items, named),
        Schema::Map(map) => return collect_names(&map.types, named),
        Schema::Union(all) => return all.variants().iter().for_each(|it| collect_names(it, named)),
        _ => None,
    };
    named.extend(name.map(|name| (name.clone(), schema.clone())));
}
