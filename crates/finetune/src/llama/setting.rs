use anyhow::{Context, Result};
use serde::de::DeserializeOwned;
use serde_json::Value;

/// The member `name` of a config, in which null counts as absent.
pub(super) fn setting<T: DeserializeOwned>(json: &Value, name: &str) -> Result<Option<T>> {
    serde_json::from_value(json[name].clone()).with_context(|| format!("`{name}`"))
}
