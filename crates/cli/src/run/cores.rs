//! Divides the cores that the launcher may use among its ranks.

/// How many cores' worth of work this process may do, given its affinity and its cgroup's quota.
pub(super) fn usable_cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

/// Each rank's cores, or nothing if there are too few or the system cannot bind.
pub(super) fn divide(ranks: usize) -> Vec<Vec<usize>> {
    shares(&physical_cores(), ranks)
}

/// Hands out whole physical cores where there are enough, and otherwise their hardware threads.
fn shares(physical: &[Vec<usize>], ranks: usize) -> Vec<Vec<usize>> {
    let units: Vec<&[usize]> = if physical.len() >= ranks {
        physical.iter().map(Vec::as_slice).collect()
    } else {
        physical.iter().flat_map(|threads| threads.chunks(1)).collect()
    };
    if units.len() < ranks {
        return Vec::new();
    }
    let start = |rank: usize| rank * units.len() / ranks;
    (0..ranks).map(|rank| units[start(rank)..start(rank + 1)].concat()).collect()
}

/// The allowed hardware threads of each physical core, in order of socket.
#[cfg(target_os = "linux")]
fn physical_cores() -> Vec<Vec<usize>> {
    use rustix::thread::{CpuSet, sched_getaffinity};

    let first_number = |cpu: usize, file: &str| -> Option<usize> {
        let path = format!("/sys/devices/system/cpu/cpu{cpu}/topology/{file}");
        std::fs::read_to_string(path).ok()?.split([',', '-', '\n']).next()?.parse().ok()
    };
    let Ok(allowed) = sched_getaffinity(None) else { return Vec::new() };
    let mut cores = std::collections::BTreeMap::<_, Vec<usize>>::new();
    for cpu in (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)) {
        let socket = first_number(cpu, "physical_package_id");
        let core = first_number(cpu, "thread_siblings_list").unwrap_or(cpu);
        cores.entry((socket, core)).or_default().push(cpu);
    }
    cores.into_values().collect()
}

#[cfg(not(target_os = "linux"))]
fn physical_cores() -> Vec<Vec<usize>> {
    Vec::new()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hardware_threads_of_a_core_stay_together_while_there_are_enough_cores() {
        let cores = [vec![0, 4], vec![1, 5], vec![2, 6], vec![3, 7]];
        assert_eq!(shares(&cores, 2), [[0, 4, 1, 5], [2, 6, 3, 7]]);
        assert_eq!(shares(&cores, 3), [vec![0, 4], vec![1, 5], vec![2, 6, 3, 7]]);
        assert_eq!(shares(&cores, 8).concat(), [0, 4, 1, 5, 2, 6, 3, 7]);
        assert!(shares(&cores, 9).is_empty());
    }
}
