//! Makes a folder for `transformers` or `peft` of the last checkpoint.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use burn::prelude::*;
use burn::tensor::DType;
use burnring::CommResult;
use burnring::checkpoint::Export;
use serde_json::{Value, json};

use crate::hub::{DESCRIPTIONS, read_json};
use crate::job::Job;
use crate::llama::{ADAPTED, adapter_factors, adapter_source, model_source};
use crate::settings::Lora;

const ADAPTER_CONFIG: &str = "adapter_config.json";

/// `record` says how training went.
pub(crate) fn write(job: &Job, record: &Value) -> Result<()> {
    let (out, export) = (&job.settings.out, Export::open(job.checkpoints())?);
    match job.settings.lora {
        Some(lora) if !job.settings.merge => write_adapter(job, export, lora)?,
        lora => write_model(job, export, lora)?,
    }
    for name in DESCRIPTIONS[1..].iter().filter(|name| job.folder.join(name).exists()) {
        // Not `copy`, which would keep a cached file read-only.
        let copied =
            fs::read(job.folder.join(name)).and_then(|bytes| fs::write(out.join(name), bytes));
        copied.with_context(|| format!("cannot copy {name} to {}", out.display()))?;
    }
    write_json(&out.join("training.json"), record)
}

fn write_model(job: &Job, export: Export, lora: Option<Lora>) -> Result<()> {
    let (out, dtype) = (&job.settings.out, job.settings.dtype);
    let export = export.float_type(dtype);
    export.write_with(out, model_source, |name, base| match lora.zip(adapter_factors(name)) {
        Some((lora, factors)) => merged(base, factors.map(|name| export.read(&name)), lora.scale()),
        None => Ok(base),
    })?;
    // `transformers` would add an earlier run's adapter to the merged weights.
    for name in [ADAPTER_CONFIG, "adapter_model.safetensors"]
        .into_iter()
        .filter(|name| out.join(name).exists())
    {
        let aside = out.join("adapter");
        let moved =
            fs::create_dir_all(&aside).and_then(|()| fs::rename(out.join(name), aside.join(name)));
        moved.with_context(|| format!("cannot move {name} to {}", aside.display()))?;
    }
    let mut config = read_json(&job.folder, DESCRIPTIONS[0])?;
    let name = match dtype {
        DType::BF16 => "bfloat16",
        DType::F16 => "float16",
        _ => "float32",
    };
    let key = if config["dtype"].is_null() { "torch_dtype" } else { "dtype" };
    config[key] = name.into();
    write_json(&out.join(DESCRIPTIONS[0]), &config)
}

fn merged(
    base: TensorData,
    [a, b]: [CommResult<TensorData>; 2],
    scale: f64,
) -> CommResult<TensorData> {
    let [base, a, b] =
        [base, a?, b?].map(|data| Tensor::<2>::from_data(data, (&Device::flex(), DType::F32)));
    Ok((base + a.matmul(b) * scale).into_data())
}

fn write_adapter(job: &Job, export: Export, lora: Lora) -> Result<()> {
    let settings = &job.settings;
    // `peft` reads only a single file.
    let export = export.file_stem("adapter_model").max_file_bytes(usize::MAX);
    export.float_type(settings.dtype).write(&settings.out, adapter_source)?;
    let base = fs::canonicalize(&settings.model)
        .map_or(settings.model.clone(), |it| it.display().to_string());
    let config = json!({
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "r": lora.rank,
        "lora_alpha": lora.alpha,
        "lora_dropout": 0.0,
        "target_modules": ADAPTED,
        "bias": "none",
        "inference_mode": true,
    });
    write_json(&settings.out.join(ADAPTER_CONFIG), &config)
}

fn write_json(path: &Path, json: &Value) -> Result<()> {
    fs::write(path, format!("{json:#}\n"))
        .with_context(|| format!("cannot write {}", path.display()))
}
