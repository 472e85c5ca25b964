//! Mends the way in which librdkafka passes over a batch with a wrong checksum.
//!
//! It takes the batch's length for a position, and so goes on in the middle of a record. Those bytes
//! can fail an assertion, which aborts the process before the error is delivered. This compiles that
//! one file again, and links it ahead of the library, whose own copy is then never needed.

fn main() -> std::io::Result<()> {
    println!("cargo::rerun-if-changed=build.rs");
    #[cfg(feature = "kafka")]
    mend()?;
    Ok(())
}

#[cfg(feature = "kafka")]
fn mend() -> std::io::Result<()> {
    use std::{env, fs, path::PathBuf};

    const FILE: &str = "rdkafka_msgset_reader.c";
    const WRONG: &str = "rd_kafka_buf_skip_to(rkbuf, crc_len);";
    const RIGHT: &str = "rd_kafka_buf_skip_to(rkbuf, len_start + hdr.Length);";

    let folder = |variable| PathBuf::from(env::var_os(variable).unwrap_or_default());
    let (root, mended) = (folder("DEP_RDKAFKA_ROOT"), folder("OUT_DIR").join(FILE));
    // A system's library has no source here, and a later release may need no help.
    let source = fs::read_to_string(root.join("src").join(FILE)).unwrap_or_default();
    if !source.contains(WRONG) {
        return Ok(());
    }
    fs::write(&mended, source.replace(WRONG, RIGHT))?;
    let settings = fs::read_to_string(root.join("Makefile.config"))?;
    cc::Build::new()
        .file(mended)
        .include(root.join("src"))
        .includes(settings.split_whitespace().filter_map(|word| word.strip_prefix("-I")))
        .warnings(false)
        .link_lib_modifier("+whole-archive")
        .try_compile("rdkafka_mended")
        .map_err(|error| std::io::Error::other(error.to_string()))
}
