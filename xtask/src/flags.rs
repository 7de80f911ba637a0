//! Picks xtask's own flags from among those of an example, which clap cannot do.

use std::ffi::OsString;

use anyhow::{Context, Result};

pub(crate) fn asks_for_help(flags: &[OsString]) -> bool {
    flags.iter().any(|flag| flag == "--help" || flag == "-h")
}

pub(crate) fn take_count(
    flags: &mut Vec<OsString>,
    flag: &str,
    least: usize,
) -> Result<Option<usize>> {
    let count = |value: String| {
        let number = value.trim().parse().ok().filter(|&number| number >= least);
        number.with_context(|| format!("{flag} needs a number from {least}, not {value:?}"))
    };
    take(flags, flag).map(count).transpose()
}

/// Removes every `flag VALUE` and `flag=VALUE`, and returns the last value.
pub(crate) fn take(flags: &mut Vec<OsString>, flag: &str) -> Option<String> {
    let mut value = None;
    let mut words = std::mem::take(flags).into_iter();
    while let Some(word) = words.next() {
        match word.to_str().and_then(|word| word.strip_prefix(flag)) {
            Some("") => value = Some(words.next().unwrap_or_default().to_string_lossy().into()),
            Some(rest) if rest.starts_with('=') => value = Some(rest[1..].to_owned()),
            _ => flags.push(word),
        }
    }
    value
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;

    pub(crate) fn words(line: &str) -> Vec<OsString> {
        line.split(' ').map(OsString::from).collect()
    }

    #[test]
    fn ranks_are_found_anywhere_among_the_examples_flags() {
        for line in ["--ranks 3 --steps 5", "--steps 5 --ranks=3", "--ranks 1 --steps 5 --ranks 3"]
        {
            let mut flags = words(line);
            assert_eq!(take_count(&mut flags, "--ranks", 1).unwrap(), Some(3));
            assert_eq!(flags, words("--steps 5"));
        }
        for line in ["--ranks", "--ranks 0", "--ranks --json"] {
            assert!(take_count(&mut words(line), "--ranks", 1).is_err());
        }
    }
}
