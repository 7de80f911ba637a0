//! The Llama family: Llama 2 and 3, SmolLM2, Mistral, and Qwen 2 and 3.

mod config;
mod layer;
mod model;
mod names;
mod projection;
mod rope;
mod setting;

pub(crate) use config::Config;
pub(crate) use model::{Llama, Targets, Tokens};
pub(crate) use names::{ADAPTED, adapter_factors, adapter_source, is_unused, model_source};
