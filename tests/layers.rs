//! The source keeps its shape: each layer uses only earlier ones, and `unsafe` stays where it is
//! needed.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use proc_macro2::{TokenStream, TokenTree};

#[derive(PartialEq)]
enum Unsafe {
    Forbidden,
    Allowed,
}

const LAYERS: &[(&str, Unsafe)] = &[
    ("model", Unsafe::Forbidden),
    ("roce", Unsafe::Forbidden),
    ("os", Unsafe::Allowed),
    ("device", Unsafe::Allowed),
    ("check", Unsafe::Forbidden),
    ("abi", Unsafe::Forbidden),
    ("capi", Unsafe::Allowed),
    ("api", Unsafe::Allowed),
    ("cli", Unsafe::Forbidden),
];

fn src() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("src")
}

#[test]
fn all_code_is_in_a_layer() {
    let entries = fs::read_dir(src()).unwrap();
    let found = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap());
    let layers = LAYERS.iter().map(|&(layer, _)| layer);
    let expected = layers.chain(["lib.rs", "main.rs"]).map(String::from);
    assert_eq!(found.collect::<BTreeSet<_>>(), expected.collect());
}

#[test]
fn each_layer_uses_only_earlier_ones() {
    for (index, (layer, _)) in LAYERS.iter().enumerate() {
        for (file, depth) in modules(&src().join(layer), 1) {
            for name in names_from_root(&fs::read_to_string(&file).unwrap(), depth) {
                let allowed = LAYERS[..=index].iter().any(|&(earlier, _)| earlier == name);
                assert!(allowed, "{} uses crate::{name}", file.display());
            }
        }
    }
}

#[test]
fn safe_layers_forbid_unsafe() {
    for (layer, _) in LAYERS.iter().filter(|(_, rule)| *rule == Unsafe::Forbidden) {
        let text = fs::read_to_string(src().join(layer).join("mod.rs")).unwrap();
        let forbids = text.lines().any(|line| line == "#![forbid(unsafe_code)]");
        assert!(forbids, "{layer} does not forbid unsafe code");
    }
}

#[test]
fn every_way_to_name_a_layer_is_seen() {
    let text = "
        use crate::a::x;
        use crate::{b::{y, z}, c};
        use super::sibling; // crate::comment
        pub(crate) fn f() { super::super::d::g(\"crate::text\") }
        mod tests { use super::super::cousin; use super::super::super::e; }
        macro_rules! m { () => { $crate::f::h() } }
        use crate::*;";
    assert_eq!(
        names_from_root(text, 2),
        ["a", "b", "c", "d", "e", "f", "*"]
    );
}

/// The Rust files under a directory, each with the number of steps from its module to the root.
fn modules(directory: &Path, depth: usize) -> Vec<(PathBuf, usize)> {
    let mut found = Vec::new();
    for entry in fs::read_dir(directory).unwrap() {
        let path = entry.unwrap().path();
        if path.is_dir() {
            found.extend(modules(&path, depth + 1));
        } else if path.ends_with("mod.rs") {
            found.push((path, depth));
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            found.push((path, depth + 1));
        }
    }
    found
}

/// The items of the crate's root that a module names, through `crate` or enough of `super`.
fn names_from_root(text: &str, depth: usize) -> Vec<String> {
    let mut names = Vec::new();
    scan(text.parse().unwrap(), depth, &mut names);
    names
}

fn scan(stream: TokenStream, depth: usize, names: &mut Vec<String>) {
    let tokens: Vec<TokenTree> = stream.into_iter().collect();
    let words: Vec<String> = tokens.iter().map(word).collect();
    for (index, token) in tokens.iter().enumerate() {
        let follows =
            |path: &[&str]| index >= path.len() && words[index - path.len()..index] == *path;
        let at_root = follows(&["crate", ":", ":"]) || follows(&["super", ":", ":"].repeat(depth));
        match token {
            TokenTree::Group(list) if at_root => {
                let words: Vec<String> = list.stream().into_iter().map(|t| word(&t)).collect();
                let paths = words.split(|word| word == ",");
                names.extend(paths.filter_map(|path| path.first().cloned()));
            }
            TokenTree::Group(group) => {
                let is_module = index >= 2 && words[index - 2] == "mod";
                scan(group.stream(), depth + usize::from(is_module), names);
            }
            _ if at_root => names.push(word(token)),
            _ => {}
        }
    }
}

fn word(token: &TokenTree) -> String {
    match token {
        TokenTree::Group(_) | TokenTree::Literal(_) => "_".into(),
        TokenTree::Ident(_) | TokenTree::Punct(_) => token.to_string(),
    }
}
