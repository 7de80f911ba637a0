//! Rewords the errors of the router's own subgroups for its user.

use burnring_core::CommError;

/// The text of `error` without what only our own code would know: the place of our call, and the
/// numbers that ranks have in our subgroups.
pub(super) fn plain(error: &CommError) -> String {
    let text = error.to_string();
    let after_call = text.split_once(".rs:").and_then(|(_, rest)| rest.split_once(": "));
    let mut text = after_call.map_or(&*text, |(_, cause)| cause).to_owned();
    while let Some((before, after)) = text.split_once(" of the job)")
        && let Some((before, job_rank)) = before.rsplit_once(" (rank ")
    {
        text = format!("{}{job_rank}{after}", before.trim_end_matches(char::is_numeric));
    }
    text
}

#[cfg(test)]
mod tests {
    use burnring_core::ErrorKind;

    use super::*;

    #[test]
    fn a_loss_is_worded_in_the_ranks_of_the_job() {
        let text = "recv_from at src/link.rs:9: rank 1 (rank 12 of the job) is cut off from rank 0 \
                    (rank 3 of the job): reset";

        let error = CommError::new(ErrorKind::RankLost, text);

        assert_eq!(plain(&error), "rank 12 is cut off from rank 3: reset");
    }
}
