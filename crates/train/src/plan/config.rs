use std::fmt;
use std::str::FromStr;

use burnring_core::{CommError, CommResult};

use crate::parallel::invalid;

/// How to divide the work, as a list such as `"fsdp,tensor=2"`. The default is data parallelism.
///
/// | Entry | The ranks along it |
/// |---|---|
/// | `data` or `ddp` | Have their own parts of each batch |
/// | `zero` | Also divide the gradients and the optimizer's state |
/// | `fsdp` | Also divide the weights of each [`Block`](super::Block) |
/// | `tensor` | Split the plan's layers |
/// | `ring` | Divide the tokens of each sequence |
/// | `pipeline` | Divide the [`Blocks`](super::Blocks) |
///
/// `=N` gives an entry's number of ranks. One entry may leave it out to take all that are left, and otherwise
/// `data` takes those. An entry with one rank does nothing.
///
/// | Entry | Default | Effect |
/// |---|---|---|
/// | `recompute=true`, `false` | Only under `fsdp` | Whether backward repeats the forward pass of each of the blocks |
/// | `micro_batches=N` | 4 for each stage of a pipeline, and else 1 | Into how many pieces a rank cuts its part of a batch |
/// | `chunks=N` | 1 | How many runs of layers each stage has, which [interleaves](crate::pipeline::Interleaved) the pipeline |
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PlanConfig {
    /// In the order of [`Axis::ALL`], with `None` for all ranks that are left.
    axes: Vec<(Axis, Option<usize>)>,
    pub(super) recompute: Option<bool>,
    pub(super) micro_batches: Option<usize>,
    pub(super) chunks: Option<usize>,
}

/// The usual name of the entry `data`.
const DDP: &str = "ddp";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Axis {
    Pipeline,
    Data,
    Zero,
    Fsdp,
    Ring,
    Tensor,
}

/// How a plan's ranks make up replicas, which are those along `data`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Shape {
    pub(crate) replicas: usize,
    pub(crate) stages: usize,
    /// How many ranks each replica has.
    pub(crate) size: usize,
}

impl Shape {
    pub(crate) fn ranks(self) -> usize {
        self.replicas * self.size
    }

    /// The replica that `rank` is in, and its position there.
    pub(crate) fn locate(self, rank: usize) -> (usize, usize) {
        let in_stage = self.size / self.stages;
        let (outer, inner) = (rank / in_stage, rank % in_stage);
        (outer % self.replicas, outer / self.replicas * in_stage + inner)
    }
}

impl Axis {
    /// Neighbouring ranks lie along the last, which has the most traffic.
    pub(super) const ALL: [Self; 6] =
        [Self::Pipeline, Self::Data, Self::Zero, Self::Fsdp, Self::Ring, Self::Tensor];

    fn named(name: &str) -> Option<Self> {
        let alias = (name == DDP).then_some(Self::Data);
        alias.or_else(|| Self::ALL.into_iter().find(|axis| axis.name() == name))
    }

    pub(super) fn name(self) -> &'static str {
        ["pipeline", "data", "zero", "fsdp", "ring", "tensor"][self as usize]
    }

    pub(super) fn name_in_mesh(self) -> &'static str {
        ["pipeline", "data", "shard", "shard", "sequence", "tensor"][self as usize]
    }
}

impl PlanConfig {
    /// How many of a job's `ranks` lie along the `entry` of this name.
    ///
    /// # Errors
    ///
    /// If the plan does not fit that many ranks.
    pub fn ranks_along(&self, entry: &str, ranks: usize) -> CommResult<usize> {
        let sizes = self.sizes(ranks)?;
        let size = Axis::named(entry).map(|axis| sizes[axis as usize]);
        size.ok_or_else(|| invalid(format_args!("a plan has no entry `{entry}`")))
    }

    /// What the plan says of `recompute`, if anything.
    pub fn recompute(&self) -> Option<bool> {
        self.recompute
    }

    /// Sets `micro_batches` to at least 1, unless the plan has it already.
    #[must_use]
    pub fn or_micro_batches(self, count: usize) -> Self {
        Self { micro_batches: self.micro_batches.or(Some(count.max(1))), ..self }
    }

    /// The number of ranks along each of [`Axis::ALL`].
    pub(super) fn sizes(&self, ranks: usize) -> CommResult<[usize; 6]> {
        let given = self.axes.iter().filter_map(|(_, size)| *size).fold(1, usize::saturating_mul);
        let mut sizes = [1; 6];
        self.axes
            .iter()
            .for_each(|&(axis, size)| sizes[axis as usize] = size.unwrap_or(ranks / given));
        if self.axes.iter().all(|(axis, size)| *axis != Axis::Data && size.is_some()) {
            sizes[Axis::Data as usize] = ranks / given;
        }
        match sizes.into_iter().fold(1, usize::saturating_mul) == ranks {
            true => Ok(sizes),
            false => Err(invalid(format_args!(
                "the plan \"{self}\" has groups of {given} ranks, and the job has {ranks}"
            ))),
        }
    }

    /// Whether it is plain data parallelism, on however many ranks there are.
    pub(crate) fn fits_any_ranks(&self) -> bool {
        matches!(self.axes[..], [] | [(Axis::Data, None)])
    }

    /// How many ranks one replica needs.
    pub(crate) fn fewest_ranks(&self) -> usize {
        let inner = self.axes.iter().filter(|(axis, _)| *axis != Axis::Data);
        inner.filter_map(|(_, size)| *size).fold(1, usize::saturating_mul)
    }

    /// The plan for as many of `ranks` as it can use, with a number in every entry. That of `data` is a limit.
    pub(crate) fn fitted(&self, ranks: usize) -> Option<(Self, Shape)> {
        let units = Some(ranks / self.fewest_ranks()).filter(|units| *units > 0)?;
        let replicas = match self.axes.iter().find(|(axis, _)| *axis == Axis::Data) {
            Some((_, most)) => units.min(most.unwrap_or(units)),
            None if self.axes.iter().all(|(_, size)| size.is_some()) => units,
            None => 1,
        };
        let inner = self.axes.iter().filter(|(axis, _)| *axis != Axis::Data);
        let inner =
            Vec::from_iter(inner.map(|&(axis, size)| (axis, size.unwrap_or(units / replicas))));
        let stages = inner.iter().find(|(axis, _)| *axis == Axis::Pipeline).map_or(1, |it| it.1);
        let shape = Shape { replicas, stages, size: inner.iter().map(|it| it.1).product() };
        let axes = inner
            .into_iter()
            .chain([(Axis::Data, replicas)])
            .map(|(axis, size)| (axis, Some(size)));
        let mut fitted = Self { axes: axes.collect(), ..self.clone() };
        fitted.axes.sort_unstable();
        Some((fitted, shape))
    }

    fn add(&mut self, entry: &str) -> Result<(), String> {
        let (name, value) = entry
            .split_once('=')
            .map_or((entry, None), |(name, it)| (name.trim(), Some(it.trim())));
        let count = || match value.map(str::parse) {
            Some(Ok(count @ 1..)) => Ok(count),
            _ => Err(format!("`{name}` needs a whole number above 0, as in `{name}=2`")),
        };
        let was_given = match &*name.replace('-', "_") {
            "micro_batches" => self.micro_batches.replace(count()?).is_some(),
            "chunks" => self.chunks.replace(count()?).is_some(),
            "recompute" => {
                let is_on = value.map_or(Ok(true), str::parse);
                self.recompute
                    .replace(is_on.map_err(|_| "`recompute` must be true or false")?)
                    .is_some()
            }
            _ => {
                let axis = Axis::named(name).ok_or_else(|| {
                    format!(
                        "`{name}` is none of data, ddp, zero, fsdp, tensor, pipeline, ring, recompute, \
                         micro_batches and chunks"
                    )
                })?;
                let was_given = self.has(axis);
                self.axes.push((axis, value.map(|_| count()).transpose()?));
                was_given
            }
        };
        if was_given { Err(format!("`{name}` is there twice")) } else { Ok(()) }
    }

    fn check(&self) -> Result<(), String> {
        let problem = if self.axes.iter().filter(|(_, size)| size.is_none()).count() > 1 {
            "only one entry may leave out its number of ranks"
        } else if self.has(Axis::Zero) && self.has(Axis::Fsdp) {
            "give `zero` or `fsdp`, and not both"
        } else if self.chunks.is_some() && !self.has(Axis::Pipeline) {
            "`chunks` needs `pipeline`"
        } else {
            return Ok(());
        };
        Err(problem.to_owned())
    }

    fn has(&self, axis: Axis) -> bool {
        self.axes.iter().any(|(own, _)| *own == axis)
    }
}

impl FromStr for PlanConfig {
    type Err = CommError;

    fn from_str(text: &str) -> CommResult<Self> {
        let (mut config, lower) = (Self::default(), text.to_lowercase());
        let mut entries = lower.split(',').map(str::trim).filter(|entry| !entry.is_empty());
        let read = entries.try_for_each(|entry| config.add(entry)).and_then(|()| config.check());
        read.map_err(|problem| invalid(format_args!("{text:?} is no plan: {problem}")))?;
        config.axes.sort_unstable();
        Ok(config)
    }
}

impl fmt::Display for PlanConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let axis = |(axis, size): &(Axis, Option<usize>)| match size {
            Some(size) => format!("{}={size}", axis.name()),
            None if *axis == Axis::Data => DDP.to_owned(),
            None => axis.name().to_owned(),
        };
        let mut entries = Vec::from_iter(self.axes.iter().map(axis));
        entries.extend(entries.is_empty().then(|| DDP.to_owned()));
        entries.extend(self.recompute.map(|is_on| format!("recompute={is_on}")));
        entries.extend(self.micro_batches.map(|count| format!("micro_batches={count}")));
        entries.extend(self.chunks.map(|count| format!("chunks={count}")));
        f.write_str(&entries.join(","))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sizes(text: &str, ranks: usize) -> Result<[usize; 6], String> {
        text.parse::<PlanConfig>().and_then(|it| it.sizes(ranks)).map_err(|error| error.to_string())
    }

    #[test]
    fn the_entry_with_no_size_or_else_data_takes_the_ranks_that_are_left() {
        assert_eq!(sizes("", 5), Ok([1, 5, 1, 1, 1, 1]));
        assert_eq!(sizes("tensor=2", 6), Ok([1, 3, 1, 1, 1, 2]));
        assert_eq!(sizes(" Tensor = 2, FSDP,micro-batches=3,", 6), Ok([1, 1, 1, 3, 1, 2]));
        assert_eq!(sizes("ddp=2,ring,pipeline=3,chunks=2", 12), Ok([3, 2, 1, 1, 2, 1]));
    }

    #[test]
    fn a_plan_shrinks_by_whole_replicas_or_else_along_the_entry_with_no_size() {
        let fitted = |text: &str, ranks| {
            let (plan, shape) = text.parse::<PlanConfig>().unwrap().fitted(ranks)?;
            assert!(plan.sizes(shape.ranks()).is_ok());
            Some(plan.to_string())
        };
        assert_eq!(fitted("tensor=2,pipeline=2", 11).unwrap(), "pipeline=2,data=2,tensor=2");
        assert_eq!(fitted("data=2,fsdp=2", 7).unwrap(), "data=2,fsdp=2");
        assert_eq!(fitted("data=2,fsdp=2", 3).unwrap(), "data=1,fsdp=2");
        assert_eq!(fitted("data=2,zero", 7).unwrap(), "data=2,zero=3");
        assert_eq!(fitted("fsdp,tensor=2", 7).unwrap(), "data=1,fsdp=3,tensor=2");
        assert_eq!(fitted("tensor=4", 3), None);
    }

    #[test]
    fn a_plan_reads_back_from_its_text() {
        let config: PlanConfig =
            "recompute,chunks=2,tensor=2,pipeline,micro_batches=3".parse().unwrap();
        assert_eq!(config.to_string().parse::<PlanConfig>().unwrap(), config);
    }

    #[test]
    fn a_bad_plan_is_told_why() {
        for (text, expected) in [
            ("moe", "`moe` is none of"),
            ("tensor=0", "a whole number above 0"),
            ("micro_batches", "a whole number above 0"),
            ("recompute=2", "true or false"),
            ("data=2,ddp=3", "twice"),
            ("fsdp,tensor", "only one entry"),
            ("zero=2,fsdp=3", "not both"),
            ("chunks=2", "needs `pipeline`"),
            ("tensor=4", "groups of 4 ranks, and the job has 6"),
            ("tensor=12,fsdp", "groups of 12 ranks"),
            ("data=2", "groups of 2 ranks"),
        ] {
            let error = sizes(text, 6).unwrap_err();
            assert!(error.contains(expected), "{error}");
        }
    }
}
