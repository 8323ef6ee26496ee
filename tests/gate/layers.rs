//! The source keeps to the table of layers in ARCHITECTURE.md.

use std::fs;
use std::path::Path;

fn text_under(path: &Path) -> String {
    match fs::read_dir(path) {
        Ok(files) => files.map(|file| text_under(&file.unwrap().path())).collect(),
        Err(_) => fs::read_to_string(path).unwrap(),
    }
}

#[test]
fn each_module_uses_only_those_after_it() {
    let table = include_str!("../../ARCHITECTURE.md").split_once("| In `src` |").unwrap().1;
    let cells = table.lines().skip(2).map_while(|row| row.split('|').nth(1));
    let order: Vec<_> = cells.flat_map(|cell| cell.split('`').skip(1).step_by(2)).collect();
    let place = |name: &str| {
        order.iter().position(|it| *it == name).unwrap_or_else(|| panic!("{name} has no row"))
    };
    for file in fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/src")).unwrap() {
        let path = file.unwrap().path();
        let module = path.file_stem().unwrap().to_str().unwrap();
        if !matches!(module, "lib" | "main") {
            let own = place(module);
            for rest in text_under(&path).split("crate::").skip(1) {
                let used = rest.split(|c: char| !c.is_ascii_lowercase()).next().unwrap();
                assert!(place(used) >= own, "{module} uses {used}");
            }
        }
    }
}
