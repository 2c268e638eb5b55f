//! No import cycle may cross a folder's border.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

type Module = Vec<String>;
/// For each file or folder, those beside it that it imports.
type Graph = BTreeMap<Module, BTreeSet<Module>>;

fn read_modules(folder: &Path, prefix: &[String], modules: &mut BTreeMap<Module, String>) {
    for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        let module = [prefix, &[path.file_stem().unwrap().to_str().unwrap().to_owned()]].concat();
        match path.is_dir() {
            true => read_modules(&path, &module, modules),
            false => drop(modules.insert(module, fs::read_to_string(path).unwrap())),
        }
    }
}

/// The paths in a file that start with `crate` or `super`, with one level of braces expanded.
fn imports(module: &[String], text: &str) -> Vec<Module> {
    let code = text.split("#[cfg(test)]\nmod tests").next().unwrap();
    let parent = module.len() - if module.last().unwrap() == "mod" { 2 } else { 1 };
    let mut found = Vec::new();
    for (start, base) in [("crate::", &module[..0]), ("super::", &module[..parent])] {
        for rest in code.split(start).skip(1) {
            let end = rest.find(|c: char| !c.is_alphanumeric() && !"_:".contains(c)).unwrap();
            let listed =
                rest[end..].strip_prefix('{').map_or("", |list| &list[..list.find('}').unwrap()]);
            for item in listed.split(',') {
                let path = format!("{}{}", &rest[..end], item.trim());
                found.push(
                    base.iter().cloned().chain(path.split("::").map(str::to_owned)).collect(),
                );
            }
        }
    }
    found
}

/// The folders that import themselves again through the files and folders beside them.
fn folders_in_cycles(modules: &BTreeMap<Module, String>) -> Vec<String> {
    let exists = |path: &[String]| modules.keys().any(|module| module.starts_with(path));
    let mut graph = Graph::new();
    for (module, text) in modules {
        for mut path in imports(module, text) {
            let shared = module.iter().zip(&path).take_while(|(one, other)| one == other).count();
            path.truncate(shared + 1);
            if !exists(&path) {
                path[shared] = "mod".to_owned();
            }
            if shared < module.len() && path.len() > shared {
                graph.entry(module[..=shared].to_vec()).or_default().insert(path);
            }
        }
    }
    let in_cycle = |start: &Module| {
        let (mut seen, mut queue) = (BTreeSet::new(), vec![start]);
        while let Some(node) = queue.pop() {
            queue.extend(graph.get(node).into_iter().flatten().filter(|&next| seen.insert(next)));
        }
        seen.contains(start)
    };
    let folders = graph.keys().filter(|node| !modules.contains_key(*node));
    folders.filter(|folder| in_cycle(folder)).map(|folder| folder.join("/")).collect()
}

#[test]
fn no_folder_is_part_of_an_import_cycle() {
    let mut modules = BTreeMap::new();
    read_modules(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src"), &[], &mut modules);
    assert_eq!(folders_in_cycles(&modules), [""; 0]);

    let timer = modules.get_mut(&["measure", "timer"].map(String::from)[..]).unwrap();
    timer.insert_str(0, "use crate::control::{Phase, Rank};\n");
    assert!(
        folders_in_cycles(&modules).contains(&"measure".to_owned()),
        "a planted cycle is missed"
    );
}
