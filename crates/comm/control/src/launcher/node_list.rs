//! Slurm's compressed lists of nodes.

/// More than any cluster has. It bounds the memory that a wrong list takes.
const MAX_NODES: usize = 1 << 18;

/// The names in `list`, of which there is at least one.
pub(super) fn names(list: &str) -> Result<Vec<String>, &'static str> {
    expand(list).ok_or("expected a list of nodes such as node[007-009,012],b2")
}

fn expand(mut list: &str) -> Option<Vec<String>> {
    let (mut names, mut starts) = (Vec::new(), vec![String::new()]);
    loop {
        let (plain, rest) = list.split_at(list.find(['[', ',']).unwrap_or(list.len()));
        starts.iter_mut().for_each(|start| *start += plain);
        if plain.contains(']') {
            return None;
        }
        if let Some(rest) = rest.strip_prefix('[') {
            let (ranges, rest) = rest.split_once(']')?;
            let numbers = numbers(ranges, MAX_NODES.checked_sub(names.len())? / starts.len())?;
            let with_each =
                |start: &String| Vec::from_iter(numbers.iter().map(|it| format!("{start}{it}")));
            (starts, list) = (starts.iter().flat_map(with_each).collect(), rest);
            continue;
        }
        if starts[0].is_empty() {
            return None;
        }
        names.append(&mut starts);
        let Some(rest) = rest.strip_prefix(',') else { return Some(names) };
        (starts, list) = (vec![String::new()], rest);
    }
}

/// `08-10,2` is `08`, `09`, `10` and `2`.
fn numbers(ranges: &str, most: usize) -> Option<Vec<String>> {
    let mut numbers = Vec::new();
    for range in ranges.split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let (width, first, last) =
            (first.len(), first.parse::<u64>().ok()?, last.parse::<u64>().ok()?);
        if last.checked_sub(first)? >= (most - numbers.len()) as u64 {
            return None;
        }
        numbers.extend((first..=last).map(|number| format!("{number:0>width$}")));
    }
    Some(numbers)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn compressed_lists_are_read() {
        let read = |list| names(list).map(|names| names.join(" "));
        assert_eq!(read("node[008-010,012],b2").unwrap(), "node008 node009 node010 node012 b2");
        assert_eq!(read("b2,node[9-10]").unwrap(), "b2 node9 node10");
        assert_eq!(read("r[1-2]n[3,5]-ib").unwrap(), "r1n3-ib r1n5-ib r2n3-ib r2n5-ib");
        for broken in ["node[1-3", "node[]", ",a", "node1]", "n[3-1]", "r[0-999]n[0-999]"] {
            assert!(read(broken).is_err(), "{broken}");
        }
    }
}
