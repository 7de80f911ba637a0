//! Runs kernels, as far as they have only the few PTX instructions that are known here.

use std::ffi::{CStr, c_char, c_int};
use std::sync::atomic::Ordering::SeqCst;

use crate::arithmetic::{from_half, to_half};
use crate::driver::{Stream, current_card, pinned_word, with_memory};
use crate::{broken, note, rule};

#[derive(Default)]
struct Kernel {
    card: usize,
    name: String,
    /// The register that has each parameter, and its size.
    parameters: Vec<(usize, usize)>,
    /// Parameters and constants count as registers. Each has a name, and a value at the start.
    registers: Vec<(String, u64)>,
    instructions: Vec<(Action, [usize; 4])>,
    label: usize,
}

enum Action {
    Compute(fn(u64, u64, u64) -> u64),
    Load(usize),
    Store(usize),
    LoadPinned,
    ReturnIf,
    /// To the one label.
    Jump,
}

impl Kernel {
    fn parse(text: &str) -> Self {
        let mut kernel = Self { card: current_card(), ..Self::default() };
        let (name, rest) = text.split_once(".entry ").unwrap().1.split_once('(').unwrap();
        let (parameters, body) = rest.split_once(")\n{").unwrap();
        kernel.name = name.to_owned();
        ["%ctaid.x", "%tid.x"].into_iter().for_each(|special| _ = kernel.register(special));
        for (size, name) in parameters.split(", ").map(|it| it.rsplit_once(' ').unwrap()) {
            let register = kernel.register(name);
            kernel.parameters.push((register, if size.ends_with("64") { 8 } else { 4 }));
        }
        for statement in body.split(';') {
            let is_break = |letter: char| letter.is_whitespace() || "[],".contains(letter);
            let mut words: Vec<_> =
                statement.split(is_break).filter(|word| !word.is_empty()).collect();
            if words[0].ends_with(':') {
                words.remove(0);
                kernel.label = kernel.instructions.len();
            }
            let (action, names) = match words[..] {
                [".reg" | "ret" | "}", ..] => continue,
                [guard, "ret"] => (Action::ReturnIf, &[&guard[1..]][..]),
                _ => (action(words[0]), &words[1..]),
            };
            let operands = [0, 1, 2, 3].map(|at| kernel.register(names.get(at).unwrap_or(&"0")));
            kernel.instructions.push((action, operands));
        }
        kernel
    }

    fn register(&mut self, name: &str) -> usize {
        self.registers.iter().position(|(known, _)| known == name).unwrap_or_else(|| {
            self.registers.push((name.to_owned(), name.parse().unwrap_or(0xbad)));
            self.registers.len() - 1
        })
    }

    fn run(&self, registers: &mut [u64]) {
        let mut next = 0;
        while let Some(&(ref action, [first, a, b, c])) = self.instructions.get(next) {
            next += 1;
            let mut bytes = [0; 8];
            match *action {
                Action::Compute(value) => {
                    registers[first] = value(registers[a], registers[b], registers[c]);
                }
                Action::Load(len) => {
                    let load = |from: &mut [u8]| bytes[..len].copy_from_slice(from);
                    with_memory(self.card, registers[a], len, load);
                    registers[first] = u64::from_le_bytes(bytes);
                }
                Action::Store(len) => with_memory(self.card, registers[first], len, |to| {
                    to.copy_from_slice(&registers[a].to_le_bytes()[..len]);
                }),
                Action::LoadPinned => {
                    registers[first] = pinned_word(registers[a]).load(SeqCst).into()
                }
                Action::Jump => next = self.label,
                Action::ReturnIf if registers[first] != 0 => return,
                Action::ReturnIf => {}
            }
        }
    }
}

fn action(instruction: &str) -> Action {
    fn single(bits: u64) -> f32 {
        f32::from_bits(bits as u32)
    }
    /// A card's NaN has all bits of its fraction set.
    fn bits(value: f32) -> u64 {
        if value.is_nan() { 0x7fff_ffff } else { value.to_bits().into() }
    }
    Action::Compute(match instruction {
        "ld.b16" | "ld.u16" => return Action::Load(2),
        "ld.b32" => return Action::Load(4),
        "ld.b64" => return Action::Load(8),
        "ld.volatile.u32" => return Action::LoadPinned,
        "bra" => return Action::Jump,
        "st.u8" => return Action::Store(1),
        "st.b16" | "st.u16" => return Action::Store(2),
        "st.b32" => return Action::Store(4),
        "st.b64" => return Action::Store(8),
        "mov.u32" | "cvt.u64.u32" | "ld.param.u32" | "ld.param.u64" => |a, _, _| a,
        "mad.wide.u32" | "mad.lo.u64" => |a, b, c| a * b + c,
        "add.u32" => |a, b, _| (a + b) & 0xffff_ffff,
        "add.u64" => |a, b, _| a + b,
        "setp.eq.u32" => |a, b, _| (a == b).into(),
        "shl.b32" => |a, b, _| (a << b) & 0xffff_ffff,
        "shr.u32" => |a, b, _| a >> b,
        "and.b32" => |a, b, _| a & b,
        "selp.b32" => |a, b, c| if c != 0 { a } else { b },
        "setp.ge.u64" => |a, b, _| (a >= b).into(),
        "setp.nan.f32" => |a, b, _| (single(a).is_nan() || single(b).is_nan()).into(),
        "cvt.rn.f32.u32" => |a, _, _| bits(a as f32),
        "cvt.rn.f64.u32" => |a, _, _| (a as f64).to_bits(),
        "cvt.f32.f16" => |a, _, _| bits(from_half((a as u16).to_le_bytes()) as f32),
        "cvt.rn.f16.f32" => |a, _, _| u16::from_le_bytes(to_half(single(a).into())).into(),
        "div.rn.f32" => |a, b, _| bits(single(a) / single(b)),
        "div.rn.f64" => |a, b, _| (f64::from_bits(a) / f64::from_bits(b)).to_bits(),
        _ => broken(&format!("the instruction {instruction} is not known")),
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuModuleLoadData(module: &mut *mut Kernel, text: *const c_char) -> c_int {
    *module = Box::into_raw(Box::new(Kernel::parse(CStr::from_ptr(text).to_str().unwrap())));
    0
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuModuleGetFunction(
    function: &mut *const Kernel,
    module: &Kernel,
    name: *const c_char,
) -> c_int {
    rule!(CStr::from_ptr(name).to_str() == Ok(&module.name), "the module has no such function");
    *function = module;
    0
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuLaunchKernel(
    kernel: &'static Kernel,
    blocks: u32,
    _: u32,
    _: u32,
    threads: u32,
    _: u32,
    _: u32,
    _: u32,
    stream: &Stream,
    arguments: *const *const u8,
    _: usize,
) -> c_int {
    note("cuLaunchKernel");
    rule!(stream.used_for("a kernel").card == kernel.card, "a kernel of another card");
    rule!(blocks > 0 && threads <= 1024, "{blocks} blocks of {threads} threads");
    let mut registers: Vec<_> = kernel.registers.iter().map(|(_, value)| *value).collect();
    for (index, &(register, size)) in kernel.parameters.iter().enumerate() {
        registers[register] = 0;
        (*arguments.add(index)).copy_to((&raw mut registers[register]).cast(), size);
    }
    let [block, thread] = [0, 1];
    let threads = u64::from(threads);
    stream.push(move || {
        for index in 0..u64::from(blocks) * threads {
            (registers[block], registers[thread]) = (index / threads, index % threads);
            kernel.run(&mut registers);
        }
    });
    0
}
