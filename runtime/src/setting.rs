//! The settings that a message can name, and how each interface spells them.

use std::fmt;
use std::sync::OnceLock;

/// A setting that an error or a warning names. It shows as the program's user would write it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Setting {
    /// The builder method. It names no type if several builders have it.
    pub method: &'static str,
    /// The command's flag, without its dashes.
    pub flag: &'static str,
}

/// The interfaces, other than the library, through which a user gives settings.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Spelling {
    /// `--max-size`
    Flag,
    /// `max_size`, as Python names it
    Keyword,
}

static SPELLING: OnceLock<Spelling> = OnceLock::new();

impl Spelling {
    /// Shows every setting of this process in this way. The first call wins.
    pub fn adopt(self) {
        SPELLING.get_or_init(|| self);
    }
}

impl fmt::Display for Setting {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match SPELLING.get() {
            None => write!(out, "`{}`", self.method),
            Some(Spelling::Flag) => write!(out, "--{}", self.flag),
            Some(Spelling::Keyword) => write!(out, "`{}`", self.flag.replace('-', "_")),
        }
    }
}

/// Declares a crate's [`Setting`]s, and lists them in `ALL` so that the command can test its flags.
#[doc(hidden)]
#[macro_export]
macro_rules! settings {
    ($($name:ident = $method:literal, $flag:literal;)*) => {
        $(
            #[doc = $method]
            pub const $name: $crate::Setting = $crate::Setting { method: $method, flag: $flag };
        )*
        /// Every setting of this module.
        pub const ALL: &[$crate::Setting] = &[$($name),*];
    };
}

/// The runtime's own settings.
pub mod job {
    settings! {
        JOB_NAME = "JobBuilder::name", "job";
        SPILL_ROOT = "JobBuilder::spill_root", "spill-dir";
    }
}
