//! Checks that all ranks start from the same facts.

use std::collections::HashMap;
use std::fmt::Display;

use burnring_core::{CommError, CommResult, ErrorKind, RankList};
use burnring_group::ProcessGroup;
use serde::{Deserialize, Serialize};

/// Returns an error on every rank, naming the first difference, unless all hold the same `facts`.
pub(crate) fn agree(group: &ProcessGroup, facts: &Vec<Fact>) -> CommResult<()> {
    // Only rank 0's list travels, because a model's is long and ranks are many.
    let reference = group.broadcast_object((group.rank() == 0).then_some(facts), 0)?;
    let differences = group.all_gather_object(&first_difference(&reference, facts))?;
    let Some(first) = differences.iter().flatten().next() else { return Ok(()) };

    let ranks: Vec<_> =
        (0..differences.len()).filter(|&rank| differences[rank].as_ref() == Some(first)).collect();
    let Difference { subject, expected, found } = first;
    let message = format!(
        "{subject} is {expected} on rank 0 but {found} on {}. It must be the same on every rank",
        RankList(&ranks)
    );
    Err(CommError::new(ErrorKind::Mismatch, message).about(ranks))
}

/// Something that must be the same on every rank. It reads as "`subject` is `value`".
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Fact {
    subject: String,
    value: String,
}

impl Fact {
    pub(crate) fn new(subject: impl Display, value: impl Display) -> Self {
        Self { subject: subject.to_string(), value: value.to_string() }
    }
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Difference {
    subject: String,
    expected: String,
    found: String,
}

fn first_difference(reference: &[Fact], own: &[Fact]) -> Option<Difference> {
    let pair = |index| (reference.get(index), own.get(index));
    let index = (0..reference.len().max(own.len())).find(|&index| match pair(index) {
        (Some(a), Some(b)) => a.subject != b.subject || a.value != b.value,
        _ => true,
    })?;
    let (expected, found) = (values(reference), values(own));
    let subjects = || [reference.get(index), own.get(index)].into_iter().flatten();
    let changed = subjects().find(|fact| expected.get(&*fact.subject) != found.get(&*fact.subject));

    Some(match changed {
        Some(Fact { subject, .. }) => Difference {
            subject: subject.clone(),
            expected: expected.get(&**subject).unwrap_or(&"missing").to_string(),
            found: found.get(&**subject).unwrap_or(&"missing").to_string(),
        },
        None => Difference {
            subject: subjects().next()?.subject.clone(),
            expected: "in one place".to_owned(),
            found: "in another".to_owned(),
        },
    })
}

fn values(facts: &[Fact]) -> HashMap<&str, &str> {
    facts.iter().map(|fact| (&*fact.subject, &*fact.value)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn compare(reference: &str, own: &str) -> Option<String> {
        let facts = |text: &str| -> Vec<Fact> {
            let pairs = text.split(' ').filter_map(|pair| pair.split_once('='));
            pairs.map(|(subject, value)| Fact::new(subject, value)).collect()
        };
        first_difference(&facts(reference), &facts(own)).map(
            |Difference { subject, expected, found }| format!("{subject}: {expected}, {found}"),
        )
    }

    #[test]
    fn changed_added_removed_and_moved_facts_are_named() {
        assert_eq!(compare("a=1 b=2", "a=1 b=2"), None);
        assert_eq!(compare("a=1 b=2", "a=1 b=3").unwrap(), "b: 2, 3");
        assert_eq!(compare("a=1 c=3", "a=1 b=2 c=3").unwrap(), "b: missing, 2");
        assert_eq!(compare("a=1 b=2", "a=1").unwrap(), "b: 2, missing");
        assert_eq!(compare("a=1 b=2", "b=2 a=1").unwrap(), "a: in one place, in another");
    }
}
