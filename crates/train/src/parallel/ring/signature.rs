//! The lap in which the ranks tell each other of their inputs.
//!
//! A ring does not compare calls as a group does. Every rank judges all signatures, so all refuse a call
//! together, with nothing left under way.

use burn::Tensor;
use burn::tensor::TensorData;
use burnring_core::{CommError, CommResult, ErrorKind, dtype_name};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::neighbours::Ring;
use crate::parallel::invalid;
use crate::parallel::shares::share;

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Signature {
    /// What must be the same on all ranks, in words.
    call: String,
    is_causal: bool,
    keys: usize,
}

impl Signature {
    pub(super) fn of(
        inputs: &[Tensor<4>; 3],
        is_causal: bool,
        tile: usize,
    ) -> Result<Self, String> {
        if tile == 0 {
            return Err("a tile needs at least one token".to_owned());
        }
        let [query, key, value] = inputs.each_ref().map(Tensor::dims);
        let shapes = format!("a query {query:?}, a key {key:?} and a value {value:?}");
        let ([batch, heads, queries, width], [_, key_heads, keys, value_width]) = (query, value);
        if [query, key, value].as_flattened().contains(&0) {
            return Err(format!("every rank needs at least one token, but it has {shapes}"));
        }
        if key != [batch, key_heads, keys, width] || value[0] != batch || heads % key_heads != 0 {
            return Err(format!("{shapes} do not fit each other"));
        }
        if is_causal && queries != keys {
            return Err(format!("causal attention needs a key for each query, not {shapes}"));
        }
        let (dtype, device) = (inputs[0].dtype(), inputs[0].device());
        if !dtype.is_float() || inputs.iter().any(|it| it.dtype() != dtype || it.device() != device)
        {
            return Err("query, key and value need one float type and one device".to_owned());
        }
        let grouping = if key_heads < heads {
            format!(" and {key_heads} heads of keys")
        } else {
            String::new()
        };
        let call = format!(
            "{} attention on {} [{batch}, {heads}, _, {width}] with values of width {value_width}{grouping}, {}",
            if is_causal { "causal" } else { "full" },
            dtype_name(dtype),
            if inputs.iter().any(Tensor::is_tracked) {
                "with gradients"
            } else {
                "without gradients"
            },
        );
        Ok(Self { call, is_causal, keys })
    }
}

/// Returns how many keys each rank has, if all ranks' signatures fit together.
pub(super) fn agree(ring: &Ring, own: Result<Signature, String>) -> CommResult<Vec<usize>> {
    let accept = |(rank, signature): (usize, Result<Signature, String>)| {
        signature
            .map_err(|refusal| invalid(format_args!("on rank {rank}, {refusal}")).about([rank]))
    };
    let signatures: Vec<_> =
        circulate(ring, own)?.into_iter().enumerate().map(accept).collect::<Result<_, _>>()?;
    if let Some(odd) = signatures.iter().position(|signature| signature.call != signatures[0].call)
    {
        let (first, other) = (&signatures[0].call, &signatures[odd].call);
        let message = format!("rank 0 asks for {first}, but rank {odd} for {other}");
        return Err(CommError::new(ErrorKind::Mismatch, message).about([0, odd]));
    }

    let counts: Vec<_> = signatures.iter().map(|signature| signature.keys).collect();
    let len = counts.iter().sum();
    let dealt: Vec<_> = (0..ring.size()).map(|rank| share(len, rank, ring.size()).len()).collect();
    if signatures[0].is_causal && counts != dealt {
        return Err(invalid(format_args!(
            "the ranks hold {counts:?} tokens, but `positions({len})` gives them {dealt:?}"
        )));
    }
    Ok(counts)
}

/// Gives every rank the values of all.
pub(super) fn circulate<T: Clone + Serialize + DeserializeOwned>(
    ring: &Ring,
    own: T,
) -> CommResult<Vec<T>> {
    let unreadable = |_| ring.out_of_step();
    let bytes = serde_json::to_vec(&own).map_err(unreadable)?;
    let mut message = TensorData::from(&bytes[..]);
    let mut all = vec![own; ring.size()];
    for step in 1..ring.size() {
        message = ring.send_recv(&message)?;
        all[ring.source(step)] = serde_json::from_slice(message.bytes()).map_err(unreadable)?;
    }
    Ok(all)
}
