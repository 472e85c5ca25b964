//! The library's messages name a setting as `` `Type::method` ``. The command shows its flag instead.

use std::sync::LazyLock;

use clap::CommandFactory;

use super::Arguments;

/// The settings whose flag has another name.
const RENAMED: [(&str, &str); 7] = [
    ("Files::filter", "where"),
    ("JobBuilder::name", "job"),
    ("JobBuilder::spill_root", "spill-dir"),
    ("Kafka::option", "kafka-option"),
    ("Kafka::skip_deleted", "kafka-skip-deleted"),
    ("Kafka::start", "kafka-start"),
    ("Retention::unit", "partition-format"),
];

fn flag_of(setting: &str) -> Option<String> {
    static FLAGS: LazyLock<Vec<String>> = LazyLock::new(|| {
        let command = Arguments::command();
        let all = command.get_subcommands().flat_map(|it| it.get_arguments());
        all.filter_map(|it| it.get_long().map(str::to_owned)).collect()
    });
    let (owner, method) = setting.split_once("::")?;
    let renamed = RENAMED.iter().find(|it| it.0 == setting).map(|it| it.1);
    let flag = renamed.unwrap_or(method).replace('_', "-");
    (owner.starts_with(char::is_uppercase) && FLAGS.contains(&flag)).then(|| format!("--{flag}"))
}

pub(super) fn with_flags(message: &str) -> String {
    let (mut shown, mut rest) = (String::new(), message);
    while let Some((before, after)) = rest.split_once('`') {
        shown += before;
        let setting = after.split_once('`').and_then(|(name, tail)| Some((flag_of(name)?, tail)));
        let (text, tail) = setting.unwrap_or(("`".to_owned(), after));
        shown += &text;
        rest = tail;
    }
    shown + rest
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn settings_become_flags_and_other_text_stays() {
        let message = "column `timeout` (or `a`b) needs `FetcherBuilder::max_size`, \
                       `JobBuilder::name` or `Resolver::allow`";
        let shown = "column `timeout` (or `a`b) needs --max-size, --job or `Resolver::allow`";
        assert_eq!(with_flags(message), shown);
    }
}
