//! Keeps the messages of the validation layers, and tells ours from Burn's.

use std::cell::Cell;

use parking_lot::Mutex;

/// The most messages of each side that are kept.
const MAX_MESSAGES: usize = 100;

/// The name of our buffers and commands in the layers' messages.
pub(crate) const LABEL: &str = "burnring transfer";

/// A warning or an error of Vulkan's validation layers.
#[derive(Clone, Debug)]
pub struct Message {
    /// What the layers said.
    pub text: String,
    /// Whether a call of this crate caused it, or it names one of our objects.
    pub is_ours: bool,
}

static MESSAGES: Mutex<Vec<Message>> = Mutex::new(Vec::new());

thread_local!(static IN_OUR_CALL: Cell<bool> = const { Cell::new(false) });

/// Counts the messages that `calls` causes as ours.
pub(crate) fn as_ours<T>(calls: impl FnOnce() -> T) -> T {
    let outer = IN_OUR_CALL.replace(true);
    let result = calls();
    IN_OUR_CALL.set(outer);
    result
}

pub(crate) fn record(text: &str) {
    // A hazard between one of our copies and a kernel shows only when Burn submits that kernel.
    let is_ours = IN_OUR_CALL.get() || text.contains(LABEL);
    let mut messages = MESSAGES.lock();
    if messages.iter().filter(|message| message.is_ours == is_ours).count() < MAX_MESSAGES {
        messages.push(Message { text: text.to_owned(), is_ours });
    }
}

pub(crate) fn messages() -> Vec<Message> {
    MESSAGES.lock().clone()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_of_burns_messages_does_not_hide_one_of_ours() {
        (0..2 * MAX_MESSAGES).for_each(|_| record("theirs"));
        as_ours(|| record("ours"));
        record("theirs");

        let (ours, theirs): (Vec<_>, Vec<_>) = messages().into_iter().partition(|it| it.is_ours);
        assert_eq!((ours.len(), &*ours[0].text, theirs.len()), (1, "ours", MAX_MESSAGES));
    }
}
