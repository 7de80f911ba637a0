use burn_ir::{TensorId, TensorIr, TensorStatus};
use rustc_hash::FxHashMap;

use crate::{Handle, TensorError};

/// The tensors of one device. An entry lasts until its tensor's last use, whatever it holds.
#[derive(Debug)]
pub struct HandleTable<H> {
    entries: FxHashMap<TensorId, Handle<H>>,
}

impl<H: Clone> HandleTable<H> {
    /// Gives `id` an entry, or replaces the one that it has.
    pub fn write(&mut self, id: TensorId, handle: Handle<H>) {
        self.entries.insert(id, handle);
    }

    /// Returns the value of `tensor`, or the error in its place, if it has an entry. A last use
    /// frees the entry, and so gets the only reference to the value.
    pub fn fetch(&mut self, tensor: &TensorIr) -> Option<Result<H, TensorError>> {
        let entry = match tensor.status {
            TensorStatus::ReadWrite => self.entries.remove(&tensor.id),
            TensorStatus::ReadOnly | TensorStatus::NotInit => self.entries.get(&tensor.id).cloned(),
        };
        entry.map(Handle::into_result)
    }

    /// The entry of `id`, if it has one.
    pub fn get(&self, id: TensorId) -> Option<&Handle<H>> {
        self.entries.get(&id)
    }

    /// Frees the entry of `id`, if it has one.
    pub fn free(&mut self, id: TensorId) {
        self.entries.remove(&id);
    }

    /// Puts `error` in place of every value. Earlier errors keep their own causes.
    pub fn lose_all(&mut self, error: &TensorError) {
        let values = self.entries.values_mut().filter(|entry| matches!(entry, Handle::Existing(_)));
        values.for_each(|entry| *entry = Handle::Errored(error.clone()));
    }

    /// The number of entries, of all three kinds.
    pub fn live(&self) -> usize {
        self.entries.len()
    }
}

impl<H> Default for HandleTable<H> {
    fn default() -> Self {
        Self { entries: FxHashMap::default() }
    }
}

#[cfg(test)]
mod tests {
    use burn_std::{DType, Shape};

    use super::*;

    fn used(id: u64, status: TensorStatus) -> TensorIr {
        TensorIr { id: TensorId::new(id), shape: Shape::new([1]), status, dtype: DType::F32 }
    }

    #[test]
    fn the_last_use_frees_an_entry_of_any_kind() {
        let handles =
            [Handle::Existing(7), Handle::NotInit, Handle::Errored(TensorError::new("no"))];
        for handle in handles {
            let mut table = HandleTable::default();
            table.write(TensorId::new(1), handle.clone());

            assert_eq!(
                table.fetch(&used(1, TensorStatus::ReadOnly)).unwrap(),
                handle.clone().into_result()
            );
            assert_eq!(table.live(), 1);
            assert_eq!(
                table.fetch(&used(1, TensorStatus::ReadWrite)).unwrap(),
                handle.into_result()
            );
            assert_eq!(table.live(), 0);
        }
    }

    #[test]
    fn a_loss_keeps_earlier_causes() {
        let (earlier, loss) = (TensorError::new("earlier"), TensorError::new("lost"));
        let mut table = HandleTable::default();
        table.write(TensorId::new(1), Handle::Existing(7));
        table.write(TensorId::new(2), Handle::Errored(earlier.clone()));

        table.lose_all(&loss);

        assert_eq!(table.fetch(&used(1, TensorStatus::ReadWrite)).unwrap(), Err(loss));
        assert_eq!(table.fetch(&used(2, TensorStatus::ReadWrite)).unwrap(), Err(earlier));
    }
}
