//! Lets the C compiler compare what this crate assumes with the real `nccl.h`.

use std::mem::offset_of;
use std::path::Path;
use std::process::Command;

use cudarc::nccl::sys::{ncclDataType_t, ncclRedOp_t, ncclResult_t, ncclUniqueId};

use super::{Config, Nccl};

/// All that `nccl.h` needs of CUDA's headers.
const CUDA_RUNTIME: &str =
    "#include <stddef.h>\ntypedef struct CUstream_st *cudaStream_t;\ntypedef void *cudaEvent_t;";

macro_rules! values {
    ($enum:ident: $($name:ident)*) => {
        [
            format!("sizeof({}) == {}", stringify!($enum), size_of::<$enum>()),
            $(format!("{} == {}", stringify!($name), $enum::$name as i64),)*
        ]
    };
}

macro_rules! field {
    ($field:ident, $name:literal) => {{
        let (offset, size) =
            (offset_of!(Config, $field), size_of_val(&Config::NON_BLOCKING.$field));
        let name = $name;
        format!("offsetof(ncclConfig_t, {name}) == {offset} && sizeof(config.{name}) == {size}")
    }};
}

#[test]
fn the_bindings_agree_with_the_real_header() {
    let Some(prefix) = std::env::var_os("BURNRING_TEST_NCCL") else {
        let remedy = "conda-forge's nccl, with its prefix in BURNRING_TEST_NCCL";
        return burnring_testkit::skip("the bindings against nccl.h", remedy);
    };
    let config = Config::NON_BLOCKING;
    let mut facts = vec![
        format!("sizeof(ncclUniqueId) == {}", size_of::<ncclUniqueId>()),
        format!("_Alignof(ncclUniqueId) == {}", align_of::<ncclUniqueId>()),
        format!("NCCL_API_MAGIC == {}u", config.magic),
        format!("NCCL_VERSION(2, 27, 0) == {}", config.version),
        format!("NCCL_CONFIG_UNDEF_INT == {}", config.cga_cluster_size),
        format!("offsetof(ncclConfig_t, minCTAs) == {}", config.size),
        field!(size, "size"),
        field!(magic, "magic"),
        field!(version, "version"),
        field!(blocking, "blocking"),
        field!(cga_cluster_size, "cgaClusterSize"),
    ];
    facts.extend(values!(ncclRedOp_t: ncclSum ncclProd ncclMax ncclMin));
    facts.extend(
        values!(ncclDataType_t: ncclInt8 ncclUint8 ncclInt32 ncclUint32 ncclInt64 ncclUint64
        ncclFloat16 ncclFloat32 ncclFloat64 ncclBfloat16),
    );
    facts.extend(values!(ncclResult_t: ncclSuccess ncclUnhandledCudaError ncclSystemError
        ncclInternalError ncclInvalidArgument ncclInvalidUsage ncclRemoteError ncclInProgress));
    facts.extend(
        Nccl::SIGNATURES.iter().map(|(name, arguments, result)| has_type(name, arguments, result)),
    );

    let include = Path::new(&prefix).join("include");
    compile(&include, &facts).unwrap_or_else(|complaints| panic!("{complaints}"));

    let wrong = has_type("ncclGetVersion", &["*mut usize"], "c_int");
    let complaints = compile(&include, &[wrong]).expect_err("a wrong signature must be caught");
    assert!(complaints.contains("assert"), "{complaints}");
}

fn has_type(name: &str, arguments: &[&str], result: &str) -> String {
    let arguments: Vec<_> = arguments.iter().map(|argument| in_c(argument)).collect();
    let arguments = if arguments.is_empty() { "void".into() } else { arguments.join(", ") };
    let result = if result == "c_int" { "ncclResult_t".into() } else { in_c(result) };
    format!("__builtin_types_compatible_p(__typeof__({name}), {result}({arguments}))")
}

fn in_c(rust: &str) -> String {
    match rust.split_once(' ') {
        Some(("*const", target)) => format!("const {} *", in_c(target)),
        Some((_, target)) => format!("{} *", in_c(target)),
        None => rust.trim_start_matches("c_").replace("usize", "size_t"),
    }
}

fn compile(include: &Path, facts: &[String]) -> Result<(), String> {
    let folder = tempfile::tempdir().unwrap();
    let mut source = String::from("#include <nccl.h>\nncclConfig_t config;\n");
    source.extend(facts.iter().map(|fact| format!("_Static_assert({fact}, {fact:?});\n")));
    let files = [("cuda_runtime.h", CUDA_RUNTIME), ("cuda_fp16.h", ""), ("facts.c", &source)];
    for (name, text) in files {
        std::fs::write(folder.path().join(name), text).unwrap();
    }
    let mut compiler = Command::new("cc");
    compiler.current_dir(folder.path()).args(["-fsyntax-only", "facts.c", "-I.", "-I"]);
    let output = compiler.arg(std::path::absolute(include).unwrap()).output().unwrap();
    if output.status.success() {
        Ok(())
    } else {
        Err(String::from_utf8_lossy(&output.stderr).into())
    }
}
