//! `cargo xtask check-install`: installs burnring as a user would, and trains on two ranks.
//!
//! The new projects have no lock file, so they get the newest versions that our manifests allow.

use std::fs;
use std::path::Path;
use std::process::{Command, ExitCode};

use anyhow::{Context, Result, ensure};
use serde_json::json;

use crate::cargo::{cargo, read, run};
use crate::launchers::burnring_run;
use crate::packages::{PROFILE, Packages};
use crate::workspace::Workspace;

const PROGRAM: &str = "examples/line.rs";
const RANKS: usize = 2;

pub(crate) fn check() -> Result<ExitCode> {
    let workspace = Workspace::read()?;
    let version = &workspace.facade()?.version;

    let packages = Packages::unpack(&workspace)?;
    let cli = packages.root.join(format!("burnring-cli-{version}"));
    let dependency = format!("burnring = \"{version}\"\n\n{}", packages.patch);
    install_and_train(&workspace, &["--path", text(&cli)?], &dependency)
        .context("from the packages")?;

    let url = format!("file://{}", text(&workspace.root)?);
    let dependency = format!("burnring = {{ git = {url:?} }}\n");
    install_and_train(&workspace, &["--git", &url, "burnring-cli"], &dependency)
        .with_context(|| format!("from the last commit of {url}"))?;

    println!("Both the packages and the last commit install, and train on {RANKS} ranks.");
    Ok(ExitCode::SUCCESS)
}

/// `source` is where `cargo install` finds the program, and `dependency` ends the new manifest.
fn install_and_train(workspace: &Workspace, source: &[&str], dependency: &str) -> Result<()> {
    let home = tempfile::tempdir().context("cannot make a temporary folder")?;
    let project = home.path().join("newcomer");
    // All share one build folder and one profile, so that both sources use the same builds of Burn.
    let cargo_in = |folder: &Path, words| {
        let mut command = cargo(words);
        command.current_dir(folder).env("CARGO_TARGET_DIR", &workspace.target_directory);
        command
    };
    // Quiet, since cargo warns of each package that the program does not need.
    println!("Running cargo install {}", source.join(" "));
    run(cargo_in(home.path(), "install --quiet --debug --root . --features finetune").args(source))?;
    finetune(home.path())?;

    run(&mut cargo_in(home.path(), "new --vcs none newcomer"))?;
    let manifest = project.join("Cargo.toml");
    let start = fs::read_to_string(&manifest)?;
    fs::write(manifest, format!("{start}burn = \"0.22\"\n{dependency}\n{PROFILE}"))?;
    fs::copy(workspace.facade()?.folder().join(PROGRAM), project.join("src/main.rs"))?;
    run(&mut cargo_in(&project, "build"))?;

    let mut job = burnring_run(&home.path().join("bin/burnring"), RANKS, &[]);
    let output = read(job.arg(workspace.target_directory.join("debug/newcomer")))?;
    print!("{output}");
    judge(&output)
}

/// Pre-trains a tiny model in `home`, which needs no download.
fn finetune(home: &Path) -> Result<()> {
    let config = json!({
        "model_type": "llama", "vocab_size": 2, "hidden_size": 4, "intermediate_size": 4,
        "num_hidden_layers": 1, "num_attention_heads": 1, "max_position_embeddings": 4,
    });
    let tokenizer = json!({
        "pre_tokenizer": { "type": "WhitespaceSplit" },
        "model": { "type": "WordLevel", "unk_token": "a", "vocab": { "a": 0, "b": 1 } },
    });
    fs::write(home.join("config.json"), config.to_string())?;
    fs::write(home.join("tokenizer.json"), tokenizer.to_string())?;
    fs::write(home.join("text.txt"), "a b ".repeat(40))?;
    let words = format!("finetune --model . --data text.txt --out tuned --from-scratch -n {RANKS}");
    run(Command::new(home.join("bin/burnring")).current_dir(home).args(words.split(' ')))?;
    ensure!(home.join("tuned/model.safetensors").exists(), "`burnring finetune` wrote no weights");
    Ok(())
}

/// Every rank must have learnt the slope, which is 3, and all the very same one.
fn judge(output: &str) -> Result<()> {
    let slope_of = |rank| {
        let start = format!("rank {rank} of {RANKS} learnt the slope ");
        let slope = output.lines().find_map(|line| line.strip_prefix(&start)?.parse().ok());
        slope.with_context(|| format!("rank {rank} of {RANKS} gave no result"))
    };
    let slopes = (0..RANKS).map(slope_of).collect::<Result<Vec<f32>>>()?;
    let is_right = |&slope: &f32| slope == slopes[0] && (slope - 3.0).abs() < 0.01;
    ensure!(slopes.iter().all(is_right), "the ranks learnt {slopes:?}, and not one slope of 3");
    Ok(())
}

fn text(path: &Path) -> Result<&str> {
    path.to_str().with_context(|| format!("{} is not UTF-8", path.display()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_must_train_as_one_job() {
        let passes = |size, first, second| {
            let line = |rank, slope| format!("rank {rank} of {size} learnt the slope {slope}\n");
            judge(&(line(1, second) + &line(0, first))).is_ok()
        };
        assert!(passes(2, 2.999, 2.999));
        assert!(!passes(1, 2.999, 2.999));
        assert!(!passes(2, 2.999, 2.998));
        assert!(!passes(2, 0.5, 0.5));
    }
}
