use burnring_core::CommResult;

use super::Launch;
use crate::settings::Environment;

pub(super) const JOB_NODES: [&str; 2] = ["SLURM_JOB_NODELIST", "SLURM_NODELIST"];

/// Step numbers from here up stand for a batch script, the shell of `salloc` and the like.
const FIRST_RESERVED_STEP: u32 = 0xffff_fff0;

/// A batch script has `SLURM_PROCID` and `SLURM_NTASKS` too, though it is one process.
pub(super) fn is_task_of_srun(env: &Environment) -> bool {
    match env.get("SLURM_STEP_ID") {
        Some(step) => step.parse::<u32>().is_ok_and(|step| step < FIRST_RESERVED_STEP),
        None => env.get("ENVIRONMENT").is_none_or(|kind| kind != "BATCH"),
    }
}

/// The step's variables come before the job's, since a step may use only part of the allocation.
pub(super) fn complete(env: &Environment, launch: &mut Launch) -> CommResult<()> {
    let layout = first_of(env, &["SLURM_STEP_TASKS_PER_NODE", "SLURM_TASKS_PER_NODE"], layout)?;
    let in_step = env.number("SLURM_STEP_NUM_TASKS")?;
    launch.world_size = in_step.or(launch.world_size).or(layout.map(|layout| layout.tasks));
    let nodes = env.number("SLURM_STEP_NUM_NODES")?.or(layout.map(|layout| layout.nodes));
    launch.one_host = nodes.map(|nodes| nodes == 1);
    launch.master_host = first_node(env, &["SLURM_STEP_NODELIST", JOB_NODES[0], JOB_NODES[1]])?;
    let step = env.get("SLURM_STEP_ID").unwrap_or_default();
    launch.id = env.get("SLURM_JOB_ID").map(|job| format!("slurm {job}.{step}"));
    Ok(())
}

pub(super) fn first_node(env: &Environment, lists: &[&str]) -> CommResult<Option<String>> {
    first_of(env, lists, |list| {
        first_name(list).ok_or("expected a list of nodes such as node[007-009,012],b2")
    })
}

fn first_of<T>(
    env: &Environment,
    names: &[&str],
    parse: impl FnOnce(&str) -> Result<T, &'static str>,
) -> CommResult<Option<T>> {
    names.iter().find(|name| env.has(name)).map_or(Ok(None), |name| env.read(name, parse))
}

/// `rack[1-2]n[007-009,012],b2` starts with `rack1n007`.
fn first_name(mut list: &str) -> Option<String> {
    let mut name = String::new();
    loop {
        let (plain, rest) = list.split_at(list.find(['[', ',']).unwrap_or(list.len()));
        name += plain;
        let Some(rest) = rest.strip_prefix('[') else {
            return Some(name).filter(|name| !name.is_empty() && !name.contains(']'));
        };
        let (ranges, rest) = rest.split_once(']')?;
        name += ranges.split([',', '-']).next().filter(|first| !first.is_empty())?;
        list = rest;
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
struct Layout {
    nodes: usize,
    tasks: usize,
}

/// `2(x3),1` is three nodes with two tasks and one with one.
fn layout(list: &str) -> Result<Layout, &'static str> {
    let add = |sum: Layout, item: &str| {
        let repeated = item.strip_suffix(')').and_then(|item| item.split_once("(x"));
        let (each, nodes) = repeated.unwrap_or((item, "1"));
        let (each, nodes) = (each.parse::<usize>().ok()?, nodes.parse::<usize>().ok()?);
        let tasks = sum.tasks.checked_add(each.checked_mul(nodes)?)?;
        Some(Layout { nodes: sum.nodes.checked_add(nodes)?, tasks })
    };
    list.split(',').try_fold(Layout::default(), add).ok_or("expected counts such as 2(x3),1")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn compressed_lists_are_read() {
        assert_eq!(first_name("node[007-009,012],b2").unwrap(), "node007");
        assert_eq!(first_name("b2,node[1-3]").unwrap(), "b2");
        assert_eq!(first_name("rack[1-2]n[3,5]-ib").unwrap(), "rack1n3-ib");
        for broken in ["node[1-3", "node[]", ",a", "node1]"] {
            assert_eq!(first_name(broken), None, "{broken}");
        }
        assert_eq!(layout("2(x3),1"), Ok(Layout { nodes: 4, tasks: 7 }));
        assert!(layout("2(x3").is_err());
    }
}
