//! Imports point one way: each folder of `src` uses only those in the rows above it in docs/design.md.

use std::{collections::HashMap, fs, path::Path};

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|letter: char| !letter.is_alphanumeric() && letter != '_')
        .filter(|word| !word.is_empty())
}

/// The row of each folder in the table under "Layout".
fn rows() -> HashMap<&'static str, usize> {
    let (_, table) = include_str!("../docs/design.md")
        .split_once("| Folder in `src` |")
        .unwrap();
    let rows = table.lines().skip(2).map_while(|row| row.split('|').nth(1));
    let numbered = rows.enumerate();
    numbered
        .flat_map(|(number, folders)| words(folders).map(move |folder| (folder, number)))
        .collect()
}

/// The paths that follow each `prefix` in the code. `crate::{a::B, c::{D, E}}` has two after `crate::`.
fn paths<'a>(code: &'a str, prefix: &str) -> Vec<&'a str> {
    let mut paths = Vec::new();
    for (at, _) in code.match_indices(prefix) {
        let rest = &code[at + prefix.len()..];
        let Some(list) = rest.strip_prefix('{') else {
            paths.extend(rest.split(';').next());
            continue;
        };
        let mut depth = 0;
        let items = list.split_once("};").unwrap().0.split(|letter| {
            depth += i32::from(letter == '{') - i32::from(letter == '}');
            letter == ',' && depth == 0
        });
        paths.extend(items);
    }
    paths
}

/// The folder of each name that the crate's root exports.
fn exported() -> HashMap<&'static str, &'static str> {
    let exports = paths(include_str!("../src/lib.rs"), "pub use self::").into_iter();
    let names = |path| {
        words(path)
            .skip(1)
            .zip(words(path).take(1).collect::<Vec<_>>().into_iter().cycle())
    };
    exports.flat_map(names).collect()
}

/// All the code in a folder, without its comments.
fn code_in(path: &Path) -> String {
    if path.is_dir() {
        return fs::read_dir(path)
            .unwrap()
            .map(|entry| code_in(&entry.unwrap().path()))
            .collect();
    }
    let text = fs::read_to_string(path).unwrap();
    text.lines()
        .filter(|line| !line.trim().starts_with("//"))
        .collect()
}

#[test]
fn each_folder_imports_only_from_the_rows_above_it() {
    let (rows, exported) = (rows(), exported());
    let entries = fs::read_dir(Path::new(ROOT).join("src"))
        .unwrap()
        .map(|entry| entry.unwrap().path());
    for path in entries.filter(|path| path.is_dir()) {
        let (folder, code) = (path.file_name().unwrap().to_str().unwrap(), code_in(&path));
        for name in paths(&code, "crate::")
            .into_iter()
            .filter_map(|path| words(path).next())
        {
            let source = exported.get(name).copied().unwrap_or(name);
            // `lock` is the root's one function.
            if source != folder && source != "lock" {
                assert!(
                    rows[source] < rows[folder],
                    "`{folder}` imports `{name}` from `{source}`"
                );
            }
        }
    }
}
