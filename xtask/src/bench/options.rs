//! The command line, and the cases that it selects.

use std::collections::BTreeSet;
use std::path::PathBuf;

use clap::ValueEnum;
use clap::builder::RangedU64ValueParser;

use super::case::{Case, Collective, KIB, Link, MIB};
use super::contender::Contender;
use super::targets;

const SIZES: [usize; 7] = [8, KIB, 64 * KIB, MIB, 16 * MIB, 64 * MIB, 256 * MIB];

/// What `cargo xtask bench` measures, and how.
#[derive(clap::Parser)]
pub struct Options {
    /// Only the cases that a target needs; the other flags narrow them further
    #[arg(long)]
    targets: bool,

    /// [default: all]
    #[arg(short, long, alias = "collective", value_name = "NAMES", value_delimiter = ',')]
    collectives: Vec<Collective>,

    /// Bytes in a rank's largest buffer, up to 1G [default: 8,1K,64K,1M,16M,64M,256M]
    #[arg(short, long, alias = "size", value_delimiter = ',', value_parser = size)]
    sizes: Vec<usize>,

    /// From 2 to 64 [default: 2,4,8]
    #[arg(short = 'n', long, value_delimiter = ',')]
    #[arg(value_parser = RangedU64ValueParser::<usize>::new().range(2..=64))]
    ranks: Vec<usize>,

    /// [default: all]
    #[arg(short, long, alias = "link", value_delimiter = ',')]
    links: Vec<Link>,

    /// [default: all]
    #[arg(long, alias = "contender", value_name = "NAMES", value_delimiter = ',')]
    contenders: Vec<Contender>,

    /// How often the contenders take turns [default: 7, or 3 where a call takes milliseconds]
    #[arg(short, long, value_name = "N")]
    #[arg(value_parser = RangedU64ValueParser::<usize>::new().range(1..))]
    pub(super) rounds: Option<usize>,

    /// Where to write bench.txt, bench.json and bench.svg [default: bench in the target folder]
    #[arg(short, long, value_name = "FOLDER")]
    output: Option<PathBuf>,

    /// A Python that has PyTorch [default: the one that .ci/run installs, else python3]
    #[arg(long, value_name = "PROGRAM")]
    pub(super) python: Option<PathBuf>,

    /// A bench-worker that is already built, in place of this checkout's
    #[arg(long, value_name = "PROGRAM")]
    pub worker: Option<PathBuf>,

    /// How long a contender may take to start, or to time a case once
    #[arg(long, value_name = "SECONDS", default_value_t = 120)]
    pub(super) timeout: u32,
}

impl Options {
    /// The cases in the order of running, and a line on each kind that is left out.
    pub(super) fn cases(&self) -> (Vec<Case>, Vec<String>) {
        let (mut cases, all_ranks) = (BTreeSet::new(), chosen(&self.ranks, &[2, 4, 8]));
        for link in chosen(&self.links, Link::value_variants()) {
            for &ranks in &all_ranks {
                for collective in chosen(&self.collectives, Collective::value_variants()) {
                    let sizes =
                        if collective.has_size() { chosen(&self.sizes, &SIZES) } else { vec![0] };
                    cases.extend(sizes.iter().map(|&bytes| Case {
                        link,
                        ranks,
                        collective,
                        bytes,
                    }));
                }
            }
        }
        if self.targets {
            let needed = targets::cases();
            cases.retain(|case| needed.contains(case));
        }
        let before = cases.len();
        cases.retain(|case| !(self.sizes.is_empty() && takes_too_long(case)));
        let left_out = (cases.len() < before).then(|| TOO_LONG.to_owned());
        (cases.into_iter().collect(), left_out.into_iter().collect())
    }

    pub(super) fn contenders(&self) -> Vec<Contender> {
        chosen(&self.contenders, Contender::value_variants())
    }

    pub(super) fn output(&self) -> PathBuf {
        let target = std::env::var_os("CARGO_TARGET_DIR").unwrap_or_else(|| "target".into());
        self.output.clone().unwrap_or_else(|| PathBuf::from(target).join("bench"))
    }
}

const TOO_LONG: &str = "cases whose calls take up to seconds, unless --sizes names them. On more than \
    2 ranks only all-reduce has 256 MiB. Over 1 Gbit/s sizes stop at 1 MiB, and for all-reduce at \
    16 MiB, or 64 MiB on 2 ranks.";

fn takes_too_long(case: &Case) -> bool {
    let largest = match (case.link, case.collective, case.ranks) {
        (Link::Gigabit, Collective::AllReduce, 2) => 64 * MIB,
        (Link::Gigabit, Collective::AllReduce, _) => 16 * MIB,
        (Link::Gigabit, _, _) => MIB,
        (_, Collective::AllReduce, _) | (_, _, 2) => 256 * MIB,
        _ => 64 * MIB,
    };
    case.bytes > largest
}

fn chosen<T: Copy + Ord>(given: &[T], default: &[T]) -> Vec<T> {
    let values = if given.is_empty() { default } else { given };
    values.iter().copied().collect::<BTreeSet<T>>().into_iter().collect()
}

/// MPI and Gloo count elements in an `int`.
fn size(text: &str) -> Result<usize, &'static str> {
    let bytes = parse_size::Config::new().with_binary().parse_size(text.trim()).ok();
    let bytes = bytes.filter(|bytes| (4..=1 << 30).contains(bytes));
    bytes.map(|bytes| bytes as usize).ok_or("give sizes from 4 to 1G, such as 8,64K,1MiB")
}
