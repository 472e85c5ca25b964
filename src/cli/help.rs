//! The short help of the jobs with many flags, and the reference of all flags.

use std::collections::HashSet;

use clap::{Arg, Command};

const INGEST: &str = "\
Usage: blobflow ingest LIST... --warehouse DIR --table NAME [FLAGS]

  --warehouse DIR|URL      The folder that holds the tables, or s3://BUCKET/FOLDER
  --table NAME             The table, which is created if it is missing
  --fetch URL[:BLOB]       The column of URLs, and the one for their bytes [url:blob]
  --null-on-missing        Store NULL for a 404, instead of failing
  --null-on-fetch-failure  Store NULL for any other dead link
  --columns A,B            Column names for a list without a header
  --where EXPR             Keep the rows that match a SQL condition
  --limit N                End after this many rows
  --skip-existing COLUMN   Leave out the values that are stored already
  --partition-by A,B       Partition a new table by these columns
  --primary-key A,B        Upsert by these columns
  --resize N               Fit each image to this many pixels
  --concurrency N          Fetches in flight [2048]
  --memory SIZE            Memory for bodies not yet written [256MiB]
  --json                   Print the summary as JSON";

const DOWNLOAD: &str = "\
Usage: blobflow download LIST... --output DIR [FLAGS]

  --output DIR|URL        A new or empty folder, or s3://BUCKET/FOLDER
  --output-format FORMAT  webdataset, parquet or files [webdataset]
  --fetch URL[:BLOB]      The column of URLs, and the name for their bytes [url:blob]
  --caption COLUMN        Also write this column as KEY.txt
  --key COLUMN            Name each row's files after this column [the row's number]
  --shard-samples N       End a shard at this many samples [10000]
  --retry-failed          Also try the dead links of earlier runs again
  --columns A,B           Column names for a list without a header
  --where EXPR            Keep the rows that match a SQL condition
  --limit N               End after this many rows
  --resize N              Fit each image to this many pixels
  --min-side N            Skip images with a shorter side
  --concurrency N         Fetches in flight [2048]
  --memory SIZE           Memory for bodies not yet written [256MiB]
  --json                  Print the summary as JSON";

const EXPORT: &str = "\
Usage: blobflow export FOLDER --warehouse DIR --table NAME [FLAGS]

  --warehouse DIR|URL  The folder that holds the tables, or s3://BUCKET/FOLDER
  --table NAME         The table
  --format FORMAT      files, webdataset or parquet [files]
  --columns A,B        Export only these columns
  --where EXPR         Export the rows that match a SQL condition
  --limit N            Stop after this many samples
  --caption COLUMN     Also write this column as KEY.txt
  --key COLUMN         Name each row's files after this column [the row's number]
  --shard-samples N    End a shard at this many samples [10000]
  --shuffle SEED       Write the samples in a random order
  --split A=98,B=2     Write a folder for each part
  --resize N           Fit each image to this many pixels
  --json               Print the summary as JSON";

const SCAN: &str = "\
Usage: blobflow scan FOLDER [FLAGS]
       blobflow scan --warehouse DIR --table NAME [FLAGS]

  --warehouse DIR|URL     The folder that holds the tables, or s3://BUCKET/FOLDER
  --table NAME            The table
  --output-format FORMAT  table, arrow or jsonl [table]
  --select A,B            Give only these columns
  --where EXPR            Give the rows that match a SQL condition
  --limit N               End after this many rows [20 in a table]
  --shuffle SEED          Give the rows in a random order
  --shard K/N             Give share K (from 0) of N
  --snapshot ID           Read this snapshot [the latest]
  --resize N              Fit each image to this many pixels";

const RETRY: &str = "\
Usage: blobflow retry --warehouse DIR --table NAME [FLAGS]

  --warehouse DIR|URL       The folder that holds the tables, or s3://BUCKET/FOLDER
  --table NAME              The table
  --reason A,B              Retry only the NULLs with these reasons
  --timeout TIME            One object's deadline [10m]
  --header HOST=NAME:VALUE  Send a header to one host
  --concurrency N           Fetches in flight [2048]
  --json                    Print the summary as JSON";

const SHORT_HELP: [(&str, &str); 5] = [
    ("ingest", INGEST),
    ("download", DOWNLOAD),
    ("export", EXPORT),
    ("retry", RETRY),
    ("scan", SCAN),
];

/// Makes each job's help show only the flags that most runs need, on one screen.
pub(super) fn shortened(mut blobflow: Command) -> Command {
    for (name, text) in SHORT_HELP {
        blobflow = blobflow.mut_subcommand(name, |job| {
            let about = job.get_about().map(ToString::to_string).unwrap_or_default();
            job.override_help(format!(
                "{about}\n\n{text}\n\n--help shows every flag, and examples.\n"
            ))
        });
    }
    blobflow
}

/// The text of `--help` as a page of the manual. A flag that several commands share stands once.
pub(super) fn reference(mut blobflow: Command) -> String {
    let mut page =
        "# Flags\n\n<!-- Written by `blobflow reference` from the help in src/cli. -->\n\n\
                    To look up a flag, run `blobflow COMMAND --help`, or search this page."
            .to_owned();
    let mut shown = HashSet::new();
    blobflow.build();
    for command in
        blobflow.get_subcommands().filter(|it| !it.is_hide_set() && it.get_name() != "help")
    {
        let about = command.get_about().map(ToString::to_string).unwrap_or_default();
        page += &format!("\n\n## {}\n\n{about}.", command.get_name());
        let flags = command.get_arguments().filter(|it| !it.is_hide_set() && it.get_id() != "help");
        let (mut own, shared): (Vec<_>, Vec<_>) =
            flags.partition(|flag| shown.insert(row_of(flag)));
        own.sort_by_key(|flag| flag.get_help_heading());
        for group in own.chunk_by(|one, other| one.get_help_heading() == other.get_help_heading()) {
            page += &format!(
                "\n\n| {} | |\n|---|---|",
                group[0].get_help_heading().unwrap_or("Options")
            );
            page.extend(group.iter().map(|flag| row_of(flag)));
        }
        let name = |flag: &&Arg| {
            format!("`{}`", flag.get_long().map_or(flag.to_string(), |it| format!("--{it}")))
        };
        if !shared.is_empty() {
            page += &format!(
                "\n\nAs above: {}.",
                shared.iter().map(name).collect::<Vec<_>>().join(", ")
            );
        }
    }
    page
}

fn row_of(flag: &Arg) -> String {
    let mut help = flag.get_help().map(ToString::to_string).unwrap_or_default();
    if flag.get_action().takes_values() {
        let values: Vec<_> =
            flag.get_possible_values().iter().map(|it| it.get_name().to_owned()).collect();
        if !values.is_empty() && !flag.is_hide_possible_values_set() {
            help += &format!(" [{}]", values.join(", "));
        }
        help.extend(
            flag.get_default_values().iter().map(|it| format!(" [default: {}]", it.display())),
        );
    }
    help.extend(
        flag.get_visible_aliases().into_iter().flatten().map(|it| format!(" [also: --{it}]")),
    );
    let cells = [format!("`{flag}`"), help.replace('*', "\\*").replace('<', "\\<")];
    format!("\n| {} |", cells.map(|cell| cell.replace('|', "\\|")).join(" | "))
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
    fn the_short_help_fits_a_screen_and_names_only_flags_that_exist() {
        let blobflow = crate::cli::command();
        for (name, text) in SHORT_HELP {
            let job = blobflow.find_subcommand(name).unwrap();
            let flags = text.split_whitespace().filter_map(|word| word.strip_prefix("--"));
            assert_eq!(flags.filter(|flag| !has_flag(job, flag)).collect::<Vec<_>>(), [""; 0]);
            assert!(text.lines().count() <= 20, "{name}");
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
