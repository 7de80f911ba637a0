//! Values as whole numbers of a few bits, with a scale for each block of them.

const BLOCK: usize = 128;

/// Appends `values`, which are finite, to `message` with 4, 8 or 32 `bits` each.
pub(super) fn encode(values: &[f32], bits: u8, message: &mut Vec<u8>) {
    if bits == 32 {
        return message.extend(values.iter().flat_map(|value| value.to_le_bytes()));
    }
    let top = f32::from(top(bits));
    for block in values.chunks(BLOCK) {
        let scale = block.iter().fold(0f32, |most, value| most.max(value.abs())) / top;
        message.extend(scale.to_le_bytes());
        // A block of zeros gives NaN, which becomes 0.
        let level = |value: &f32| ((value / scale).round().clamp(-top, top) + top) as u8;
        let byte = |values: &[f32]| values.iter().rev().fold(0, |all, it| all << 4 | level(it));
        message.extend(block.chunks(usize::from(8 / bits)).map(byte));
    }
}

/// Takes `len` values from the front of `message`.
pub(super) fn decode(message: &mut &[u8], len: usize, bits: u8) -> Vec<f32> {
    let mut take =
        |bytes: usize| message.split_off(..bytes).expect("replicas have the same fragments");
    if bits == 32 {
        return take(4 * len).as_chunks().0.iter().copied().map(f32::from_le_bytes).collect();
    }
    let (top, per_byte, mut values) =
        (f32::from(top(bits)), usize::from(8 / bits), Vec::with_capacity(len));
    while values.len() < len {
        let scale = f32::from_le_bytes(take(4).as_chunks().0[0]);
        let count = BLOCK.min(len - values.len());
        let bytes = take(count.div_ceil(per_byte));
        let level = |at: usize| bytes[at / per_byte] >> (at % per_byte * 4) & u8::MAX >> (8 - bits);
        values.extend((0..count).map(|at| (f32::from(level(at)) - top) * scale));
    }
    values
}

/// The number that stands for a block's largest magnitude.
fn top(bits: u8) -> u8 {
    (1 << (bits - 1)) - 1
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_comes_back_within_half_a_level_of_its_own_block() {
        for (bits, bytes, levels) in
            [(4, 3 * 4 + 129, 7.0), (8, 3 * 4 + 257, 127.0), (32, 4 * 257, f32::MAX)]
        {
            let size = |at: usize| [1e3, 1e-6, 0.0][at / BLOCK];
            let values = Vec::from_iter((0..2 * BLOCK + 1).map(|at| (at as f32).sin() * size(at)));
            let mut message = Vec::new();
            encode(&values, bits, &mut message);
            assert_eq!(message.len(), bytes);

            let mut rest = &message[..];
            for (at, value) in decode(&mut rest, values.len(), bits).into_iter().enumerate() {
                assert!(
                    (value - values[at]).abs() <= 0.501 * size(at) / levels,
                    "{bits} bits, at {at}"
                );
            }
            assert!(rest.is_empty());
        }
    }
}
