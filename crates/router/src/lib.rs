//! One Burn program on devices in any process.
