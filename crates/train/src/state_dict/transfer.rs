//! Passes the state of training from the ranks that have it to those that train next, however either divide it.
//!
//! It is a checkpoint that never leaves memory. A rank takes each region from itself if it can, so ranks that
//! keep their places send and receive nothing.

use std::collections::{BTreeMap, HashMap};

use burn::module::Module;
use burn::tensor::TensorData;
use burnring_core::{CommResult, Rank};
use burnring_group::ProcessGroup;
use safetensors::Dtype;

use super::load::{Needs, Wanted};
use super::manifest::{Entry, LOSSES, Manifest};
use super::misfit;
use super::runs::copy;
use super::snapshot::{self, Index};
use super::tensor_file::value_size;
use crate::outcome::{agreed, agreed_unless_ended};
use crate::placement::{Holding, Region};
use crate::replica::Replica;

/// How many bytes all ranks together send in one round. It bounds the memory of the messages.
const ROUND_BYTES: usize = 256 << 20;

/// By rank, the ranks from which it takes its state. Those hold all of one state between them.
pub(crate) type Sources = [Vec<Rank>];

/// A region on its way from one rank to another.
struct Move<'a> {
    from: Rank,
    to: Rank,
    name: &'a str,
    region: Region,
    value_size: usize,
}

impl Move<'_> {
    fn bytes(&self) -> usize {
        self.region.len() * self.value_size
    }
}

/// Fills the `new` replica of each rank that has one, with the group that it trains in, from the `old` ones of
/// its `sources`. It keeps its progress, and gets the schedule of `leader`. Every rank of `group` must call it.
pub(crate) fn transfer<M: Module>(
    group: &ProcessGroup,
    (sources, leader): (&Sources, Rank),
    old: &Replica<M>,
    new: Option<(&ProcessGroup, &mut Replica<M>)>,
) -> CommResult<()> {
    let rank = group.rank();
    let header = agreed(group, (rank == leader).then(|| snapshot::header(old)).transpose())?;
    let mut manifest: Manifest = group.broadcast_object(header.as_ref(), leader)?;
    let is_source = sources.iter().flatten().any(|source| *source == rank);
    let own = is_source.then(|| snapshot::take_own(old, rank));
    let (shard, index) = agreed(group, own.transpose())?.unwrap_or_default();
    let indexes: Vec<Index> = group.all_gather_object(&index)?;

    let described =
        sources[rank].iter().try_for_each(|&it| indexes[it].clone().add_to(&mut manifest));
    agreed(group, described)?;
    let losses = new.as_ref().map_or(&[][..], |(_, new)| &new.progress.losses);
    let entry = Entry {
        dtype: Dtype::F64,
        shape: vec![losses.len()],
        export_transposed: false,
        parts: Vec::new(),
    };
    manifest.tensors.insert(LOSSES.into(), entry);
    let needs = new.as_ref().map(|(training, new)| Needs::of(training, new, &manifest, false));
    let needs = agreed_unless_ended(group, needs.transpose())?;

    let mut wanted = needs.as_ref().map(|needs| needs.regions.clone()).unwrap_or_default();
    wanted.remove(LOSSES);
    let mut bytes =
        exchange(group, (sources, &indexes), HashMap::from_iter(shard), wanted, &manifest)?;
    bytes.insert(LOSSES.into(), losses.iter().flat_map(|loss| loss.to_le_bytes()).collect());
    let filled = needs.zip(new).map(|(needs, (training, new))| {
        let progress = new.progress.clone();
        needs.filled(training, new, bytes)?.put_into(new);
        new.progress = progress;
        Ok(())
    });
    agreed(group, filled.unwrap_or(Ok(())))
}

/// Returns the bytes of the regions that this rank has `wanted`, and gives the others theirs from what it has `held`.
fn exchange(
    group: &ProcessGroup,
    (sources, indexes): (&Sources, &[Index]),
    held: HashMap<String, TensorData>,
    wanted: Wanted<Region>,
    manifest: &Manifest,
) -> CommResult<Wanted<Vec<u8>>> {
    let rank = group.rank();
    let own =
        wanted.iter().map(|(name, region)| Holding { name: name.clone(), region: region.clone() });
    let all_wanted = group.all_gather_object(&Vec::from_iter(own))?;
    let entries =
        indexes.iter().map(|index| index.tensors.iter().map(|(name, it)| (&**name, it)).collect());
    let entries: Vec<HashMap<&str, &Entry>> = entries.collect();
    let own_part = |name: &str| {
        let entry = entries[rank][name];
        (entry.region_of(&entry.parts[0]), held[name].as_bytes())
    };
    let zeros = |(name, region): (&String, &Region)| {
        (name.clone(), vec![0; region.len() * value_size(manifest.tensors[name].dtype)])
    };
    let mut bytes: Wanted<_> = wanted.iter().map(zeros).collect();
    let mut put = |it: &Move, from: (&Region, &[u8])| {
        let target = bytes.get_mut(it.name).expect("a rank is sent only what it has wanted");
        copy(from, (&wanted[it.name], target), it.value_size);
    };

    let (kept, mut sent): (Vec<_>, Vec<_>) =
        moves(sources, &entries, &all_wanted)?.into_iter().partition(|it| it.from == it.to);
    for it in kept.iter().filter(|it| it.to == rank) {
        let (region, values) = own_part(it.name);
        put(it, (&region, values));
    }
    // Each round then has work for all ranks that get anything.
    sent.sort_by_key(|it| it.name);
    let mut in_round = 0;
    let same_round = |last: &Move, _: &Move| {
        in_round += last.bytes();
        let has_room = in_round < ROUND_BYTES;
        in_round *= usize::from(has_room);
        has_room
    };
    for round in sent.chunk_by(same_round) {
        let mut messages = vec![Vec::new(); group.world_size()];
        for it in round.iter().filter(|it| it.from == rank) {
            let ((region, values), message) = (own_part(it.name), &mut messages[it.to]);
            let start = message.len();
            message.resize(start + it.bytes(), 0);
            copy((&region, values), (&it.region, &mut message[start..]), it.value_size);
        }
        let messages = group.all_to_all(messages)?;
        let mut rests = Vec::from_iter(messages.iter().map(Vec::as_slice));
        for it in round.iter().filter(|it| it.to == rank) {
            let values = rests[it.from].split_off(..it.bytes());
            put(it, (&it.region, values.expect("all ranks have worked out the same moves")));
        }
    }
    Ok(bytes)
}

/// Who gives what to whom. `entries` and `wanted` are by rank, and so the result is the same on all.
fn moves<'a>(
    sources: &Sources,
    entries: &[HashMap<&str, &Entry>],
    wanted: &'a [Vec<Holding>],
) -> CommResult<Vec<Move<'a>>> {
    let mut moves = Vec::new();
    for (to, wanted) in wanted.iter().enumerate() {
        for (number, Holding { name, region }) in wanted.iter().enumerate() {
            let mut holders: BTreeMap<Region, (usize, Vec<Rank>)> = BTreeMap::new();
            for &rank in &sources[to] {
                let Some(entry) = entries[rank].get(&**name) else { continue };
                for shared in
                    entry.parts.iter().filter_map(|it| entry.region_of(it).overlap(region))
                {
                    holders
                        .entry(shared)
                        .or_insert((value_size(entry.dtype), Vec::new()))
                        .1
                        .push(rank);
                }
            }
            if holders.keys().map(Region::len).sum::<usize>() != region.len() {
                return Err(misfit(format_args!(
                    "the ranks' pieces do not make up `{name}`, {region}"
                )));
            }
            moves.extend(holders.into_iter().map(|(region, (value_size, ranks))| {
                let from =
                    if ranks.contains(&to) { to } else { ranks[(to + number) % ranks.len()] };
                Move { from, to, name, region, value_size }
            }));
        }
    }
    Ok(moves)
}
