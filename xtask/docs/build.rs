//! Makes a function of each block of Rust on each page, for `tests/blocks.rs`.
//!
//! A block may leave out its imports and the values that it starts from. Those are in
//! `contexts/all.rs` and in the page's own file there, if it has one, which go before the block. A
//! block that quotes an example line for line is compiled as a part of that example instead.

#[allow(unreachable_pub)]
#[path = "src/files.rs"]
mod files;

use std::path::{Path, PathBuf};
use std::{env, fs, io};

fn main() -> io::Result<()> {
    if env::var_os("CARGO_FEATURE_BLOCKS").is_none() {
        return Ok(());
    }
    for source in ["../../README.md", "../../docs", "../../examples", "contexts"] {
        println!("cargo::rerun-if-changed={source}");
    }
    let output = PathBuf::from(env::var_os("OUT_DIR").expect("set by cargo"));
    let common = fs::read_to_string("contexts/all.rs")?;
    let examples = files::files_in("examples", "rs").into_iter().map(fs::read_to_string);
    let examples = unindented(&examples.collect::<io::Result<String>>()?);
    let (mut index, mut compiled) = (String::new(), Vec::new());
    for path in files::pages() {
        let name = path.file_stem().unwrap_or_default().to_string_lossy().to_lowercase();
        let own = Path::new("contexts").join(format!("{name}.rs"));
        let own = if own.exists() { fs::read_to_string(own)? } else { String::new() };
        for (line, block) in blocks(&fs::read_to_string(&path)?) {
            compiled.push(block.clone());
            if examples.contains(&unindented(&block)) {
                continue;
            }
            // The compiler's errors give the file's name, and with it the block's place.
            let function = format!("{}_md_line_{line}", name.replace('-', "_"));
            let file = output.join(format!("{function}.rs"));
            let body = format!("async || -> Result<_, Error> {{\n{block};\nOk(unreachable!()) }}");
            fs::write(&file, format!("fn {function}() {{\n{common}{{\n{own}{body};\n}} }}\n"))?;
            index += &format!("include!({file:?});\n");
        }
    }
    index += &format!("const COMPILED: &[&str] = &{compiled:?};\n");
    fs::write(output.join("blocks.rs"), index)
}

fn unindented(code: &str) -> String {
    code.lines().fold("\n".to_owned(), |all, line| all + line.trim_start() + "\n")
}

/// Each block with the line of its fence. A Markdown parser here would change the features of crates
/// that Burn's macros are built with, so a test compares this with one.
fn blocks(page: &str) -> Vec<(usize, String)> {
    let (mut lines, mut blocks) = ((1..).zip(page.lines()), Vec::new());
    while let Some((start, _)) = lines.find(|(_, line)| line.starts_with("```rust")) {
        let code = lines.by_ref().take_while(|(_, line)| *line != "```");
        blocks.push((start, code.map(|(_, line)| format!("{line}\n")).collect()));
    }
    blocks
}
