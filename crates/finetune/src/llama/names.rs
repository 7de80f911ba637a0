//! Where `transformers` and `peft` keep each of the model's parameters.

use burnring::checkpoint::Source;

/// The projections that get adapters, which are all.
pub(crate) const ADAPTED: [&str; 7] =
    ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"];

/// PyTorch has each linear layer's outputs first.
pub(crate) fn model_source(name: &str) -> Source {
    match name {
        "lm_head.weight" => Source::named(name).transposed(),
        _ if name.contains(".lora.") => Source::skip(),
        _ if name.ends_with(".base.weight") => {
            Source::named(format!("model.{}", name.replace(".base.", "."))).transposed()
        }
        _ => Source::named(format!("model.{}", name.replace(".base.", "."))),
    }
}

pub(crate) fn adapter_source(name: &str) -> Source {
    let Some((projection, factor)) = name.split_once(".lora.") else { return Source::skip() };
    let factor = if factor.starts_with('a') { 'A' } else { 'B' };
    Source::named(format!("base_model.model.model.{projection}.lora_{factor}.weight")).transposed()
}

/// The names of the two factors beside the parameter `name`, if that is a projection's matrix.
pub(crate) fn adapter_factors(name: &str) -> Option<[String; 2]> {
    let projection = name.strip_suffix(".base.weight")?;
    Some(['a', 'b'].map(|factor| format!("{projection}.lora.{factor}.weight")))
}

/// Whether files may have this tensor although it follows from the config or from another.
pub(crate) fn is_unused(stored: &str, is_tied: bool) -> bool {
    stored.ends_with("rotary_emb.inv_freq") || (is_tied && stored == "lm_head.weight")
}
