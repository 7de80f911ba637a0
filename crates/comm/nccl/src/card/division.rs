//! The kernels that turn a sum into a mean, with the native backend's rounding.
//!
//! NCCL's own average multiplies each input by a rounded 1/n, so that the mean of equal values can
//! differ from them. The kernels are PTX, which the driver compiles for any card.

use std::ffi::c_void;
use std::ptr::null_mut;

use burn_std::DType;
use burnring_core::CommResult;
use cudarc::driver::sys::{CUdeviceptr, CUfunction};

use super::{Card, Stream, cuda};

const THREADS: u32 = 256;

/// Reads floats of one dtype, divides them, and writes floats of another.
#[derive(Clone, Copy)]
pub(crate) struct Division {
    card: &'static Card,
    function: CUfunction,
}

// SAFETY: A function belongs to its context, not to a thread, and is never unloaded.
unsafe impl Send for Division {}

impl Division {
    /// Compiles the kernel if it is the first time, which may wait for all work on the card. An f64
    /// goes only with an f64.
    pub(crate) fn load(card: &'static Card, from: DType, to: DType) -> CommResult<Self> {
        let mut loaded = card.divisions.lock();
        if let Some((_, division)) = loaded.iter().find(|(dtypes, _)| *dtypes == [from, to]) {
            return Ok(*division);
        }
        let (_current, text) = (card.enter()?, source(from, to) + "\0");
        let (mut module, mut function) = (null_mut(), null_mut());
        // SAFETY: Both strings end with a zero, and the driver keeps neither.
        unsafe {
            cuda!(card.driver, cuModuleLoadData(&mut module, text.as_ptr().cast()))?;
            cuda!(card.driver, cuModuleGetFunction(&mut function, module, c"divide".as_ptr()))?;
        }
        loaded.push(([from, to], Self { card, function }));
        Ok(Self { card, function })
    }

    /// Queues the division of `count` elements, of which there is at least one.
    ///
    /// # Safety
    ///
    /// Both addresses have that many aligned elements on this card, which are left alone until `stream`
    /// is idle. They are the same elements or lie apart.
    pub(crate) unsafe fn queue(
        self,
        stream: &Stream,
        [mut from, mut to]: [CUdeviceptr; 2],
        count: usize,
        mut divisor: u32,
    ) -> CommResult<()> {
        let (_current, mut count) = (self.card.enter()?, count as u64);
        // The driver refuses more than 2³¹ blocks, which no card has the memory for.
        let blocks = u32::try_from(count.div_ceil(THREADS.into())).unwrap_or(u32::MAX);
        let mut arguments: [*mut c_void; 4] = [
            (&raw mut from).cast(),
            (&raw mut to).cast(),
            (&raw mut count).cast(),
            (&raw mut divisor).cast(),
        ];
        let (arguments, stream) = (arguments.as_mut_ptr(), stream.raw());
        // SAFETY: These are the kernel's arguments, which the driver copies, and the caller vouches
        // for the memory.
        unsafe {
            cuda!(
                self.card.driver,
                cuLaunchKernel(
                    self.function,
                    blocks,
                    1,
                    1,
                    THREADS,
                    1,
                    1,
                    0,
                    stream,
                    arguments,
                    null_mut()
                )
            )
        }
    }
}

fn source(from: DType, to: DType) -> String {
    let load = match from {
        DType::F64 => "ld.b64 %double, [%from];",
        DType::F16 => "ld.b16 %half, [%from]; cvt.f32.f16 %single, %half;",
        DType::BF16 => "ld.u16 %single, [%from]; shl.b32 %single, %single, 16;",
        _ => "ld.b32 %single, [%from];",
    };
    let divide = match from {
        DType::F64 => {
            "cvt.rn.f64.u32 %double_divisor, %ranks; div.rn.f64 %double, %double, %double_divisor;"
        }
        _ => {
            "cvt.rn.f32.u32 %single_divisor, %ranks; div.rn.f32 %single, %single, %single_divisor;"
        }
    };
    let store = match to {
        DType::F64 => "st.b64 [%to], %double;",
        DType::F16 => "cvt.rn.f16.f32 %half, %single; st.b16 [%to], %half;",
        // Older cards cannot convert to bf16, so this rounds to even on the bits.
        DType::BF16 => {
            "setp.nan.f32 %is_nan, %single, %single;
             shr.u32 %carry, %single, 16; and.b32 %carry, %carry, 1; add.u32 %carry, %carry, 32767;
             add.u32 %single, %single, %carry; shr.u32 %single, %single, 16;
             selp.b32 %single, 32704, %single, %is_nan; st.u16 [%to], %single;"
        }
        _ => "st.b32 [%to], %single;",
    };
    include_str!("division.ptx")
        .replace("{threads}", &THREADS.to_string())
        .replace("{from width}", &from.size().to_string())
        .replace("{to width}", &to.size().to_string())
        .replace("{load}", load)
        .replace("{divide}", divide)
        .replace("{store}", store)
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    #[test]
    fn nvidias_assembler_accepts_every_kernel() {
        use DType::*;
        let remedy = "conda-forge's cuda-nvcc-tools, with its ptxas in BURNRING_TEST_PTXAS";
        let Some(ptxas) = burnring_testkit::find_or_skip("ptxas", remedy) else { return };
        let folder = tempfile::tempdir().unwrap();
        for (from, to) in [(F64, F64), (F32, F32), (BF16, BF16), (F16, F32), (F32, F16)] {
            std::fs::write(folder.path().join("kernel.ptx"), source(from, to)).unwrap();
            let mut command = Command::new(&ptxas);
            command.current_dir(&folder).args(["--warning-as-error", "-arch=sm_90", "kernel.ptx"]);
            let output = command.output().unwrap();
            assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        }
    }
}
