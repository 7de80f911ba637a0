//! Finds the files of a published model, and the one that counts for each tensor.

use std::collections::{BTreeMap, BTreeSet};
use std::io::BufReader;
use std::path::{Component, Path, PathBuf};

use burnring_core::CommResult;
use safetensors::tensor::TensorInfo;
use serde::Deserialize;

use crate::state_dict::tensor_file::{TensorFile, open_plain};
use crate::state_dict::{misfit, unreadable, unusable};

const USUAL_INDEX: &str = "model.safetensors.index.json";

#[derive(Debug)]
pub(super) struct Files {
    files: Vec<TensorFile>,
    /// For each tensor, the files that it may come from.
    holders: BTreeMap<String, Vec<usize>>,
}

#[derive(Deserialize)]
struct Index {
    /// The name of each tensor's file.
    weight_map: BTreeMap<String, PathBuf>,
}

impl Files {
    pub(super) fn open(path: &Path) -> CommResult<Self> {
        if path.is_dir() {
            Self::in_folder(path)
        } else if path.extension().is_some_and(|it| it == "json") {
            Self::in_index(path)
        } else {
            Self::of([path.to_owned()])
        }
    }

    /// The names of all tensors, in order.
    pub(super) fn names(&self) -> impl Iterator<Item = &str> {
        self.holders.keys().map(String::as_str)
    }

    pub(super) fn contains(&self, name: &str) -> bool {
        self.holders.contains_key(name)
    }

    pub(super) fn find(&self, name: &str) -> CommResult<(&TensorFile, &TensorInfo)> {
        let holders = self.holders.get(name).into_iter().flatten().map(|&index| &self.files[index]);
        let mut found = holders.filter_map(|file| Some((file, file.info(name)?)));
        match (found.next(), found.next()) {
            (Some(only), None) => Ok(only),
            (Some((first, _)), Some((second, _))) => Err(misfit(format_args!(
                "both {} and {} have `{name}`. Open one file, or an index",
                first.path.display(),
                second.path.display()
            ))),
            (None, _) => Err(misfit(format_args!(
                "no file has a tensor `{name}`. Give `load_with` its name in the files, or \
                 `Source::skip()` to keep the parameter's initial value"
            ))),
        }
    }

    fn in_folder(folder: &Path) -> CommResult<Self> {
        let entries = folder.read_dir().and_then(|all| all.map(|one| Ok(one?.path())).collect());
        let paths: BTreeSet<PathBuf> = entries.map_err(|error| unreadable(folder, error))?;
        let name =
            |path: &Path| path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        // A variant's index is named like `model.safetensors.index.fp16.json`.
        let is_index =
            |name: String| name.contains(".safetensors.index.") && name.ends_with(".json");
        let indexes: Vec<_> = paths.iter().filter(|path| is_index(name(path))).collect();
        let files: Vec<_> = paths.iter().filter(|it| name(it).ends_with(".safetensors")).collect();
        match indexes[..] {
            _ if paths.contains(&folder.join(USUAL_INDEX)) => {
                Self::in_index(&folder.join(USUAL_INDEX))
            }
            [only] => Self::in_index(only),
            [first, second, ..] => Err(unusable(
                folder,
                format_args!("has both {} and {}. Open one of those", name(first), name(second)),
            )),
            [] if files.is_empty() => Err(unusable(folder, "holds no safetensors file")),
            [] => Self::of(files.into_iter().cloned()),
        }
    }

    fn in_index(path: &Path) -> CommResult<Self> {
        let damaged = |problem: String| unusable(path, format_args!("is damaged: {problem}"));
        let file = open_plain(path).map_err(|error| unreadable(path, error))?;
        let Index { weight_map } = serde_json::from_reader(BufReader::new(file))
            .map_err(|error| damaged(error.to_string()))?;
        let names = Vec::from_iter(BTreeSet::from_iter(weight_map.values()));
        let is_inside =
            |name: &Path| name.components().all(|it| matches!(it, Component::Normal(_)));
        if let Some(name) = names.iter().find(|name| !is_inside(name)) {
            return Err(damaged(format!("{} is not within its folder", name.display())));
        }

        let mut files = Self::of(names.iter().map(|name| path.with_file_name(name)))?;
        for (tensor, name) in &weight_map {
            let index = names.partition_point(|other| *other < name);
            if files.files[index].info(tensor).is_none() {
                return Err(damaged(format!("{} has no `{tensor}`", name.display())));
            }
            files.holders.insert(tensor.clone(), vec![index]);
        }
        Ok(files)
    }

    fn of(paths: impl IntoIterator<Item = PathBuf>) -> CommResult<Self> {
        let files = paths.into_iter().map(|path| TensorFile::open(&path));
        let files: Vec<_> = files.collect::<CommResult<_>>()?;
        let mut holders = BTreeMap::<_, Vec<_>>::new();
        for (index, file) in files.iter().enumerate() {
            file.names().into_iter().for_each(|name| holders.entry(name).or_default().push(index));
        }
        Ok(Self { files, holders })
    }
}
