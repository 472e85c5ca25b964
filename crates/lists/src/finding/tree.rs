//! Walks the files below a folder that the inputs name, one at a time and in no order.

use std::collections::HashSet;
use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, io};

use blobflow_storage::{Object, as_url, io_error, wait};
use futures::TryStreamExt;
use glob::{MatchOptions, Pattern};
use tokio_util::sync::CancellationToken;

use super::list_file::Stat;
use super::listing::{Inputs, resolve};
use super::object_listing;
use super::siblings::{is_clutter, note_kind};
use super::web::is_web;
use crate::ListError;
use crate::error::check_stop;
use crate::setting::FORMAT;

const WILD: [char; 3] = ['*', '?', '['];

/// The folder to which a manifest's paths are relative.
#[derive(Clone, Debug)]
pub(crate) struct Root {
    /// Canonical, or a URL.
    pub path: PathBuf,
    pub object: Option<Object>,
    /// What the roots of all inputs have in common. The rows' paths are relative to it.
    pub base: PathBuf,
    /// The folders that its files may lie in, once links are resolved.
    pub allowed: Arc<[PathBuf]>,
}

impl Root {
    pub fn allows(&self, resolved: &Path) -> bool {
        self.allowed.iter().any(|folder| resolved.starts_with(folder))
    }
}

/// A root, and which of its files the inputs name.
#[derive(Debug)]
pub(super) struct Tree {
    pub root: Root,
    /// The first input that names it, for messages.
    pub input: String,
    is_whole: bool,
    names: HashSet<OsString>,
    /// Each pattern, and its parts.
    patterns: Vec<(Pattern, Vec<Pattern>)>,
}

/// Gets a file's relative path, its facts, and whether the inputs name it. Notes come in any case.
type Visit<'a> = dyn FnMut(&Path, Stat, bool) -> io::Result<()> + 'a;

impl Inputs {
    /// The folders that the inputs name or lie in, as far as that shows without a request.
    pub fn places(&self) -> Vec<PathBuf> {
        let inputs = self.paths.iter().filter(|input| !is_web(input) && *input != "-");
        let of_input = |input: &PathBuf| match (as_url(input), split(input)) {
            // It may be an object, whose folder is then its root.
            (Some(_), (root, Wanted::All)) => {
                [root.parent().filter(|it| as_url(it).is_some()).map(Into::into), Some(root)]
            }
            (Some(_), (root, _)) => [Some(root), None],
            (None, (root, _)) => {
                [Some(root), input.canonicalize().ok().filter(|_| input.is_symlink())]
            }
        };
        let places: HashSet<_> = inputs.flat_map(of_input).flatten().collect();
        places.into_iter().filter(|it| as_url(it).is_some() || it.is_absolute()).collect()
    }

    /// The inputs by their roots, so that the names which a shell has expanded take one walk.
    pub(super) fn trees(&self, stop: &CancellationToken) -> Result<Vec<Tree>, ListError> {
        let mut allowed = self.places();
        allowed.extend(self.fetcher.iter().flat_map(|it| it.allowed_dirs()).cloned());
        let (allowed, mut trees) = (Arc::<[_]>::from(allowed), Vec::<Tree>::new());
        let setting = |problem| ListError::Setting { problem };
        let object_at = |path: &Path| {
            let object = as_url(path).map(|url| self.storage.object(url)).transpose();
            object.map_err(|cause| setting(format!("cannot use an input: {cause}")))
        };
        for input in &self.paths {
            if is_web(input) || input == "-" {
                return Err(setting(format!(
                    "with {FORMAT} set to files, each input must be a folder, a glob or a file, here or in a bucket"
                )));
            }
            let (shown, (mut path, mut wanted)) = (input.display().to_string(), split(input));
            if let (Wanted::All, Some(object)) = (&wanted, object_at(&path)?)
                && object_listing::find(&object, stop)
                    .map_err(ListError::unreadable(&shown))?
                    .is_some()
            {
                wanted = Wanted::Name(path.file_name().unwrap_or_default().into());
                path.pop();
            }
            let tree = match trees.iter().rposition(|tree| tree.root.path == path) {
                Some(at) => &mut trees[at],
                None => {
                    let root = Root {
                        object: object_at(&path)?,
                        base: path.clone(),
                        path,
                        allowed: allowed.clone(),
                    };
                    let (is_whole, names, patterns) = Default::default();
                    trees.push_mut(Tree { root, input: shown.clone(), is_whole, names, patterns })
                }
            };
            let compile = |text: &str| {
                Pattern::new(text)
                    .map_err(|it| setting(format!("{shown} is no valid pattern: {}", it.msg)))
            };
            match wanted {
                Wanted::All => tree.is_whole = true,
                Wanted::Name(name) => drop(tree.names.insert(name)),
                Wanted::Matches(text) => {
                    let parts = text.split('/').map(compile).collect::<Result<_, _>>()?;
                    tree.patterns.push((compile(&text)?, parts));
                }
            }
        }
        let holds_all = |it: &&Path| trees.iter().all(|tree| tree.root.path.starts_with(it));
        let base = trees.first().and_then(|first| first.root.path.ancestors().find(holds_all));
        let base = base.map(PathBuf::from).unwrap_or_default();
        trees.iter_mut().for_each(|tree| tree.root.base.clone_from(&base));
        Ok(trees)
    }
}

enum Wanted {
    All,
    Name(OsString),
    Matches(String),
}

/// An input's root, and what it names there. What exists is never taken for a pattern.
fn split(input: &Path) -> (PathBuf, Wanted) {
    let real = |folder: &Path| match as_url(folder) {
        Some(url) => url.trim_end_matches('/').into(),
        None => {
            let folder = Path::new(".").join(folder);
            folder.canonicalize().or_else(|_| std::path::absolute(&folder)).unwrap_or(folder)
        }
    };
    if let (true, Some(folder), Some(name)) = (input.is_file(), input.parent(), input.file_name()) {
        return (real(folder), Wanted::Name(name.into()));
    }
    let is_fixed = |it: &&Path| it.exists() || !it.to_string_lossy().contains(WILD);
    let root = input.ancestors().find(is_fixed).unwrap_or(Path::new(""));
    match input.strip_prefix(root).map(Path::to_string_lossy) {
        Ok(pattern) if !pattern.is_empty() => (real(root), Wanted::Matches(pattern.into())),
        _ => (real(root), Wanted::All),
    }
}

impl Tree {
    /// A pattern that matches a folder names all that is in it.
    fn names(&self, file: &Path) -> bool {
        let options = MatchOptions { require_literal_separator: true, ..MatchOptions::new() };
        let matches = |path: &Path| {
            let path = path.to_string_lossy();
            !path.is_empty() && self.patterns.iter().any(|it| it.0.matches_with(&path, options))
        };
        self.is_whole || self.names.contains(file.as_os_str()) || file.ancestors().any(matches)
    }

    fn may_name_files_in(&self, folder: &Path) -> bool {
        let leads_there = |parts: &Vec<Pattern>| {
            let mut fixed = parts.iter().take_while(|part| part.as_str() != "**").zip(folder);
            fixed.all(|(part, name)| part.matches(&name.to_string_lossy()))
        };
        self.is_whole || self.patterns.iter().any(|(_, parts)| leads_there(parts))
    }

    pub fn walk(
        &self,
        inputs: &Inputs,
        stop: &CancellationToken,
        visit: &mut Visit,
    ) -> Result<(), ListError> {
        let own = inputs.output.iter().chain(&inputs.bad_records);
        let own = own.filter_map(|it| as_url(it).map(Into::into).or_else(|| resolve(it).ok()));
        let mut walk = Walk { tree: self, own: own.collect(), stop, visit };
        match &self.root.object {
            Some(folder) => walk.objects(folder).map_err(ListError::unreadable(&self.input)),
            None => walk.folder(Path::new(""), &mut vec![self.root.path.clone()]),
        }
    }
}

struct Walk<'a, 'v> {
    tree: &'a Tree,
    /// What the job writes.
    own: Vec<PathBuf>,
    stop: &'a CancellationToken,
    visit: &'a mut Visit<'v>,
}

impl Walk<'_, '_> {
    fn is_left_out(&self, relative: &Path, whole: &Path) -> bool {
        let is_clutter = relative.iter().any(|part| is_clutter(part.as_bytes()));
        (is_clutter && !self.tree.names.contains(relative.as_os_str()))
            || self.own.iter().any(|own| whole.starts_with(own))
    }

    fn objects(&mut self, folder: &Object) -> io::Result<()> {
        let (tree, folder) = (self.tree, folder.join(""));
        let lister = folder.operator().lister_with(&folder.key);
        let lister = lister.recursive(tree.is_whole || !tree.patterns.is_empty()).into_future();
        let mut lister = wait(self.stop, lister)?.map_err(io_error)?;
        while let Some(entry) = wait(self.stop, lister.try_next())?.map_err(io_error)? {
            let key = entry.path().strip_prefix(&folder.key).unwrap_or_default();
            let (path, is_file) = (Path::new(key), entry.metadata().is_file());
            let is_named = tree.names(path);
            if is_file
                && (is_named || note_kind(key.as_bytes()).is_some())
                && !self.is_left_out(path, &tree.root.path.join(path))
            {
                // Two objects can have the same stamp, which two local files cannot.
                let stat = object_listing::stat_of(entry.metadata()).unstamped();
                (self.visit)(path, stat, is_named)?;
            }
        }
        Ok(())
    }

    /// `above` has the real paths of this folder and those around it.
    fn folder(&mut self, folder: &Path, above: &mut Vec<PathBuf>) -> Result<(), ListError> {
        let (tree, real) = (self.tree, above.last().cloned().unwrap_or_default());
        let unreadable = |path: &Path, cause| ListError::unreadable(&path.to_string_lossy())(cause);
        let entries = match fs::read_dir(&real) {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => return Ok(()),
            entries => entries.map_err(|cause| unreadable(&real, cause))?,
        };
        for entry in entries {
            let entry = check_stop(self.stop).and(entry).map_err(|it| unreadable(&real, it))?;
            let (path, mut target) = (folder.join(entry.file_name()), entry.path());
            if self.is_left_out(&path, &target) {
                continue;
            }
            let is_link = entry.file_type().is_ok_and(|it| it.is_symlink());
            let found = match is_link {
                true => {
                    target.canonicalize().map(|real| target = real).and_then(|()| target.metadata())
                }
                false => entry.metadata(),
            };
            let is_named = tree.names(&path);
            let found = match found {
                Ok(found) if found.is_dir() && tree.may_name_files_in(&path) => found,
                Ok(found)
                    if found.is_file()
                        && (is_named || note_kind(path.as_os_str().as_bytes()).is_some()) =>
                {
                    found
                }
                Err(cause) if is_named && (is_link || cause.kind() != io::ErrorKind::NotFound) => {
                    return Err(unreadable(&entry.path(), cause));
                }
                _ => continue,
            };
            if is_link && (is_named || found.is_dir()) && !tree.root.allows(&target) {
                let [link, target] = [entry.path(), target].map(|it| it.display().to_string());
                return Err(ListError::LinkLeadsOut { link, target });
            }
            if found.is_file() {
                (self.visit)(&path, Stat::of(&found), is_named).map_err(ListError::Spill)?;
                continue;
            }
            // The files of such a folder come under its own name.
            let is_alias =
                target.strip_prefix(&tree.root.path).is_ok_and(|own| tree.may_name_files_in(own));
            if !(is_link && (is_alias || above.contains(&target))) {
                above.push(target);
                self.folder(&path, above)?;
                above.pop();
            }
        }
        Ok(())
    }
}
