//! `CUDA_VISIBLE_DEVICES` and its kin, for the APIs that do not read them.
//!
//! Each variable counts one maker's cards, in the order of that maker's own runtime.

use burnring_core::{CommError, CommResult, ErrorKind};

use crate::Adapter;
use crate::adapter::{AMD, INTEL, NVIDIA};
use crate::host::Host;

const CUDA: &str = "CUDA_VISIBLE_DEVICES";

/// Those of `adapters` that the variables leave, in their order. `adapters` has each card once, discrete
/// cards first, and each sort by address.
pub(crate) fn visible(adapters: &[Adapter], host: &Host) -> CommResult<Vec<Adapter>> {
    let (software, cards): (Vec<_>, Vec<_>) = adapters.iter().partition(|it| it.is_software);
    let mut makers = Vec::new();
    for card in &cards {
        if !makers.contains(&card.vendor) {
            makers.push(card.vendor);
        }
    }
    let (mut left, mut unmatched) = (Vec::new(), None);
    for &maker in &makers {
        let own = cards.iter().filter(|card| card.vendor == maker).copied();
        let mut choice = Choice { host, cards: own.collect(), unmatched: &mut unmatched };
        choice.apply_variables(maker, makers.contains(&NVIDIA))?;
        left.append(&mut choice.cards);
    }
    // Slurm gives every maker's variable the same value, so one that matches nothing may be harmless.
    if let Some(error) = unmatched.filter(|_| left.is_empty()) {
        return Err(error);
    }
    left.sort_by_key(|card| !card.is_discrete);
    Ok(left.into_iter().chain(software).cloned().collect())
}

/// One maker's cards, as the variables narrow them down.
struct Choice<'a, 'card> {
    host: &'a Host,
    cards: Vec<&'card Adapter>,
    /// The error for a variable that asks for cards and gets none.
    unmatched: &'a mut Option<CommError>,
}

impl Choice<'_, '_> {
    fn apply_variables(&mut self, maker: u32, has_nvidia: bool) -> CommResult<()> {
        let host = self.host;
        let set = |name| Some((name, host.variable(name)?));
        // To their runtimes, these are as good as unset when they are empty.
        let filled = |name| set(name).filter(|(_, value)| !["", "default"].contains(value));
        let (outer, inner) = match maker {
            NVIDIA => (set(CUDA), None),
            AMD => {
                let cuda = set(CUDA).filter(|_| !has_nvidia);
                let inner = set("HIP_VISIBLE_DEVICES").or(cuda).or(filled("GPU_DEVICE_ORDINAL"));
                (set("ROCR_VISIBLE_DEVICES"), inner)
            }
            INTEL => (filled("ZE_AFFINITY_MASK"), None),
            _ => (None, None),
        };
        let selector = filled("ONEAPI_DEVICE_SELECTOR").filter(|_| maker == INTEL);
        if outer.or(inner).or(selector).is_none() {
            // A job that was given some of NVIDIA's cards, or none at all, was not given these.
            if host.variable(CUDA).is_some_and(|list| has_nvidia || names_none(list)) {
                self.cards.clear();
            }
            return Ok(());
        }
        // ROCm has an order and UUIDs of its own. Only Intel counts discrete cards first.
        let rocm = if maker == AMD { host.rocm_cards() } else { Vec::new() };
        let in_rocm = |card: &Adapter| {
            rocm.iter().position(|(address, _)| card.pci_address.as_ref() == Some(address))
        };
        let uuid = |card: &&Adapter| match maker {
            AMD => in_rocm(card).map(|place| rocm[place].1.clone()),
            _ => card.uuid.clone(),
        };
        if maker != INTEL {
            self.cards.sort_by_key(|it| (in_rocm(it).unwrap_or(usize::MAX), &it.pci_address));
        }
        // Schedulers set both to the same cards, and do not mean the second to count within the first.
        let inner = inner.filter(|(_, list)| outer.is_none_or(|(_, outer)| outer != *list));
        for (name, list) in outer.into_iter().chain(inner) {
            let uuids: Vec<_> = self.cards.iter().map(uuid).collect();
            self.keep(name, list, listed(list, &uuids, self.unknown_order(maker)))?;
        }
        let Some((name, terms)) = selector else { return Ok(()) };
        self.keep(name, terms, selected(terms, self.cards.len()))
    }

    /// Why the cards' numbers cannot be told, if so.
    fn unknown_order(&self, maker: u32) -> Option<&'static str> {
        let is_mixed = self.cards.iter().any(|card| card.name != self.cards[0].name);
        if self.cards.iter().any(|card| card.pci_address.is_none()) {
            Some("wgpu gives the cards no PCI address to number them by. Unset it")
        } else if maker == NVIDIA
            && is_mixed
            && self.host.variable("CUDA_DEVICE_ORDER") != Some("PCI_BUS_ID")
        {
            Some(
                "CUDA numbers unlike cards by their speed, which wgpu does not tell. Set \
                 CUDA_DEVICE_ORDER=PCI_BUS_ID, or give UUIDs",
            )
        } else {
            None
        }
    }

    fn keep(&mut self, name: &str, value: &str, places: Result<Places, String>) -> CommResult<()> {
        let error = |why: &str| {
            let message = format!("cannot tell which GPUs {name}={value:?} means: {why}");
            CommError::new(ErrorKind::InvalidSetting, message)
        };
        let (places, count) = (places.map_err(|why| error(&why))?, self.cards.len());
        if places.is_none() && count > 0 {
            let why = format!("it names none of the {count} of that maker that wgpu finds");
            self.unmatched.get_or_insert(error(&why));
        }
        self.cards = places.into_iter().flatten().map(|it| self.cards[it]).collect();
        Ok(())
    }
}

/// Which of the cards a variable names, or `None` if it names only cards that are not there.
type Places = Option<Vec<usize>>;

/// Slurm used to say `NoDevFiles`.
fn names_none(list: &str) -> bool {
    ["", "-1", "none", "nodevfiles"].contains(&entries(list).next().unwrap_or_default().as_str())
}

fn entries(list: &str) -> impl Iterator<Item = String> {
    list.split(',').map(|entry| entry.trim().to_lowercase())
}

/// Reads numbers and the starts of UUIDs. As in CUDA, the list ends at the first that is not there.
fn listed(
    list: &str,
    uuids: &[Option<String>],
    unknown_order: Option<&str>,
) -> Result<Places, String> {
    let (mut places, mut counts) = (Vec::new(), false);
    for entry in entries(list).take_while(|entry| !names_none(entry)) {
        let place = if let Some(start) = entry.strip_prefix("gpu-") {
            let fits = |it: &usize| uuids[*it].as_ref().is_some_and(|it| it.starts_with(start));
            match (0..uuids.len()).filter(fits).collect::<Vec<_>>()[..] {
                [] => None,
                [place] => Some(place),
                _ => return Err(format!("several UUIDs start with {start:?}")),
            }
        } else {
            counts = true;
            Some(number(&entry)?).filter(|place| *place < uuids.len())
        };
        let Some(place) = place else { break };
        if !places.contains(&place) {
            places.push(place);
        }
    }
    match unknown_order {
        Some(why) if counts && (1..uuids.len()).contains(&places.len()) => Err(why.to_owned()),
        _ => Ok(Some(places).filter(|places| !places.is_empty() || names_none(list))),
    }
}

/// Reads oneAPI's terms, such as `level_zero:gpu;!level_zero:0`, for `count` of Intel's cards.
fn selected(terms: &str, count: usize) -> Result<Places, String> {
    let (mut accepted, mut discarded) = (None::<Vec<usize>>, Vec::new());
    for term in terms.to_lowercase().split(';').map(str::trim).filter(|term| !term.is_empty()) {
        let (places, term) = match term.strip_prefix('!') {
            Some(term) => (&mut discarded, term),
            None => (accepted.get_or_insert_default(), term),
        };
        let (backend, devices) = term.split_once(':').ok_or("expected terms like level_zero:0")?;
        for device in entries(devices) {
            match (backend.trim(), device.as_str()) {
                ("cuda" | "hip" | "native_cpu", _) | (_, "cpu" | "fpga") => {}
                ("*" | "level_zero" | "opencl", "*" | "gpu") => places.extend(0..count),
                ("*" | "level_zero", device) => places.push(number(device)?),
                _ => return Err("only level_zero's numbers can be matched with cards".to_owned()),
            }
        }
    }
    let accepted = accepted.unwrap_or_else(|| (0..count).collect());
    let is_there = accepted.is_empty() || accepted.iter().any(|place| *place < count);
    let is_left = |place: &usize| accepted.contains(place) && !discarded.contains(place);
    Ok(is_there.then(|| (0..count).filter(is_left).collect()))
}

fn number(entry: &str) -> Result<usize, String> {
    entry.parse().map_err(|_| match entry.starts_with("mig-") || entry.contains('.') {
        true => format!("{entry:?} is a part of a card, and wgpu takes only whole cards"),
        false => format!("{entry:?} is neither a number nor a UUID"),
    })
}

#[cfg(test)]
mod tests;
