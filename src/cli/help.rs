//! The short help of the jobs with many flags, and the reference of all flags.

use clap::Command;

/// What `-h` shows. `--help` shows every flag.
const COMMON: [(&str, &str); 4] = [
    (
        "ingest",
        "warehouse table fetch null-on-missing null-on-fetch-failure partition-by primary-key \
         columns where limit skip-existing resize concurrency memory json",
    ),
    (
        "download",
        "output output-format fetch caption key shard-samples retry-failed columns where limit \
         resize min-side concurrency memory json",
    ),
    ("retry", "warehouse table reason fetch concurrency timeout retries header memory json"),
    ("export", "warehouse table format columns where limit key caption shard-samples resize json"),
];

pub(super) fn shortened(mut blobflow: Command) -> Command {
    for (name, common) in COMMON {
        blobflow = blobflow.mut_subcommand(name, |job| {
            let examples = job.get_after_help().map(ToString::to_string).unwrap_or_default();
            let first = examples.lines().nth(1).unwrap_or_default();
            let short = format!("Example:\n{first}\n\n--help shows every flag.");
            // One list with no headings fits on a screen.
            let template =
                "{about}\n\n{usage-heading} {usage}\n\n{positionals}\n{options}{after-help}";
            let is_long = std::env::args_os().all(|word| word != "-h");
            let job = job.after_long_help(examples.clone()).after_help(short);
            let job = job.mut_args(|flag| {
                let is_rare =
                    flag.get_long().is_some_and(|it| !common.split(' ').any(|name| name == it));
                flag.hide_short_help(is_rare)
            });
            if is_long { job } else { job.help_template(template) }
        });
    }
    blobflow
}

pub(super) fn reference(blobflow: Command) -> String {
    let mut page = "# Flags\n\n<!-- Written by `blobflow reference`. Edit the help in src/cli/. -->\n\n\
                    To look up a flag, run `blobflow COMMAND --help`. This page holds the same text.\n"
        .to_owned();
    let mut blobflow = blobflow.term_width(100);
    blobflow.build();
    for command in
        blobflow.get_subcommands_mut().filter(|it| !it.is_hide_set() && it.get_name() != "help")
    {
        let help = command.render_long_help().to_string();
        let lines: Vec<_> = help.lines().map(str::trim_end).collect();
        page += &format!(
            "\n## {}\n\n```text\n{}\n```\n",
            command.get_name(),
            lines.join("\n").trim_end()
        );
    }
    page.trim_end().to_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn has_flag(command: &Command, name: &str) -> bool {
        command.get_arguments().any(|flag| flag.get_long() == Some(name))
    }

    #[test]
    fn the_manual_has_the_current_reference() {
        assert!(
            include_str!("../../docs/reference/flags.md").trim_end()
                == reference(crate::cli::command()),
            "run `cargo run -- reference > docs/reference/flags.md`"
        );
    }

    #[test]
    fn the_short_help_names_only_flags_that_exist() {
        let blobflow = crate::cli::command();
        for (name, common) in COMMON {
            let job = blobflow.find_subcommand(name).unwrap();
            assert!(common.split(' ').all(|flag| has_flag(job, flag)), "{name}");
        }
    }

    #[test]
    fn each_setting_that_a_message_can_name_is_a_flag() {
        let blobflow = crate::cli::command();
        let all = [
            blobflow_runtime::job_setting::ALL,
            blobflow_operators::setting::ALL,
            blobflow_shards::setting::ALL,
            blobflow_fetch::setting::ALL,
            blobflow_lists::setting::ALL,
            blobflow_storage::setting::ALL,
            blobflow_table::setting::ALL,
            #[cfg(feature = "image")]
            blobflow_image::setting::ALL,
            #[cfg(feature = "kafka")]
            blobflow_kafka::setting::ALL,
        ];
        for setting in all.concat() {
            assert!(blobflow.get_subcommands().any(|it| has_flag(it, setting.flag)), "{setting:?}");
        }
    }
}
