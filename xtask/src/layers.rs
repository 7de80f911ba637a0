//! The step of `cargo xtask lint` that keeps dependencies between our crates pointing one way.

use std::path::Path;

use anyhow::{Result, ensure};

use crate::workspace::{Package, Workspace};

/// For each folder under `crates`, the folders that its crates may depend on. The first match
/// counts. Tests may depend on anything.
const LAYERS: &[(&str, &[&str])] = &[
    ("ir", &[]),
    ("comm/core", &["ir"]),
    // These get only the traits that an outside author has.
    ("comm/gloo", &["ir", "comm/core"]),
    ("comm/mpi", &["ir", "comm/core"]),
    ("comm/nccl", &["ir", "comm/core", "backends/cuda"]),
    ("comm/shm", &["ir", "comm/core"]),
    ("comm/tcp", &["ir", "comm/core"]),
    ("comm/control", &["ir", "comm/core", "comm/tcp"]),
    ("comm/trace", &["ir", "comm/core"]),
    ("comm/group", &["ir", "comm"]),
    // `doctor` lists the GPUs in a build with no backend of Burn.
    ("backends/vulkan", &[]),
    ("probe", &["ir", "comm", "backends/vulkan"]),
    // NCCL needs the CUDA driver, so these lie below the group.
    ("backends/cuda", &["ir", "comm/core", "backends/cube"]),
    ("backends/cube", &["ir", "comm/core"]),
    ("router", &["ir", "comm/core", "comm/control", "comm/group"]),
    ("gateway", &["ir", "comm/core", "comm/control", "comm/tcp", "router"]),
    ("backends", &["ir", "comm/core", "comm/group", "router", "backends"]),
    ("train", &["ir", "comm/core", "comm/control", "comm/group"]),
    ("testkit", &["ir", "comm", "router"]),
    // It gets only what users have.
    ("finetune", &["burnring"]),
    ("cli", &["ir", "comm", "probe", "router", "gateway", "backends", "finetune"]),
    ("burnring", &["ir", "comm", "probe", "router", "gateway", "backends", "train", "testkit"]),
];

pub(crate) fn lint() -> Result<()> {
    let workspace = Workspace::read()?;
    let faults = faults(&workspace.packages, &workspace.root.join("crates"));
    ensure!(faults.is_empty(), "against {}:\n  {}", file!(), faults.join("\n  "));
    Ok(())
}

fn faults(packages: &[Package], crates: &Path) -> Vec<String> {
    let mut faults = Vec::new();
    for package in packages {
        let Ok(from) = package.folder().strip_prefix(crates) else { continue };
        let name = &package.name;
        let Some((_, allowed)) = LAYERS.iter().find(|(layer, _)| from.starts_with(layer)) else {
            faults.push(format!("{name} is in no layer"));
            continue;
        };
        for dependency in package.dependencies.iter().filter(|it| !it.is_for_tests()) {
            let Some(path) = &dependency.path else { continue };
            let to = path.strip_prefix(crates).unwrap_or(path);
            if !allowed.iter().any(|layer| to.starts_with(layer)) {
                faults.push(format!("{name} must not depend on {}", to.display()));
            }
            let has_commands = dependency.features.iter().any(|feature| feature == "commands");
            if has_commands && from != Path::new("router") {
                faults.push(format!("{name} turns on ir's commands, which only the router may"));
            }
        }
    }
    faults
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn faults_of(folder: &str, dependency: Value) -> Vec<String> {
        let mut package = Package::made_up("it", &format!("/w/crates/{folder}"), &[]);
        package.dependencies.push(serde_json::from_value(dependency).unwrap());
        faults(&[package], Path::new("/w/crates"))
    }

    fn on(folder: &str, kind: Option<&str>) -> Value {
        json!({ "path": format!("/w/crates/{folder}"), "kind": kind, "features": [] })
    }

    #[test]
    fn a_dependency_that_points_the_wrong_way_fails() {
        for (from, to) in [
            ("ir", "comm/core"),
            ("comm/group", "router"),
            ("comm/group", "probe"),
            ("comm/tcp", "comm/group"),
            ("router", "backends/cpu"),
            ("train", "backends/wgpu"),
            ("cli", "burnring"),
        ] {
            let fault = format!("it must not depend on {to}");
            assert_eq!(faults_of(from, on(to, None)), [fault.as_str()]);
            assert_eq!(faults_of(from, on(to, Some("build"))), [fault.as_str()]);
            assert_eq!(faults_of(from, on(to, Some("dev"))), [""; 0]);
        }
        assert_eq!(faults_of("backends/cpu", on("router", None)), [""; 0]);
    }

    #[test]
    fn a_new_crate_must_be_given_a_layer() {
        assert_eq!(faults_of("comm/quic", on("ir", None)), ["it is in no layer"]);
    }

    #[test]
    fn only_the_router_turns_on_the_commands() {
        let commands = json!({ "path": "/w/crates/ir", "features": ["commands"] });
        assert_eq!(faults_of("router", commands.clone()), [""; 0]);
        let fault = "it turns on ir's commands, which only the router may";
        assert_eq!(faults_of("train", commands), [fault]);
    }
}
