use std::fmt;

use crate::Rank;

/// Shows ranks the way messages name them: `rank 2`, or `ranks 0-3, 7`.
#[derive(Clone, Copy, Debug)]
pub struct RankList<'a>(pub &'a [Rank]);

impl fmt::Display for RankList<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut separator = match self.0.len() {
            0 => return f.write_str("no rank"),
            1 => "rank ",
            _ => "ranks ",
        };
        for run in self.0.chunk_by(|a, b| a.checked_add(1) == Some(*b)) {
            write!(f, "{separator}{}", run[0])?;
            if let [_, .., last] = run {
                write!(f, "-{last}")?;
            }
            separator = ", ";
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn runs_of_ranks_are_joined() {
        assert_eq!(RankList(&[2]).to_string(), "rank 2");
        assert_eq!(RankList(&[0, 1, 2, 3, 7, 9, 10]).to_string(), "ranks 0-3, 7, 9-10");
    }
}
