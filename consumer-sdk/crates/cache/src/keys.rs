//! Keys packed by length, without the pointer and header that an allocation each would cost.

const STEP_BYTES: usize = 4;

#[derive(Debug, Clone, Copy)]
#[repr(C, packed(2))]
pub(crate) struct KeyRef {
    slot: u32,
    length: u16,
}

#[derive(Default)]
struct Shelf {
    bytes: Vec<u8>,
    free_slots: Vec<u32>,
}

/// Shelf `n` holds keys of up to `n + 1` steps.
#[derive(Default)]
pub(crate) struct Keys {
    shelves: Vec<Shelf>,
    used_bytes: usize,
}

impl Keys {
    pub fn used_bytes(&self) -> usize {
        self.used_bytes
    }

    pub fn add(&mut self, key: &[u8]) -> KeyRef {
        let length = u16::try_from(key.len()).expect("the key's length was checked");
        let (shelf, width) = shelf_for(length);
        if self.shelves.len() <= shelf {
            self.shelves.resize_with(shelf + 1, Shelf::default);
        }
        let Shelf { bytes, free_slots } = &mut self.shelves[shelf];
        let slot = free_slots.pop().unwrap_or_else(|| {
            bytes.resize(bytes.len() + width, 0);
            (bytes.len() / width - 1) as u32
        });
        bytes[slot as usize * width..][..key.len()].copy_from_slice(key);
        self.used_bytes += width;
        KeyRef { slot, length }
    }

    pub fn get(&self, KeyRef { slot, length }: KeyRef) -> &[u8] {
        let (shelf, width) = shelf_for(length);
        &self.shelves[shelf].bytes[slot as usize * width..][..usize::from(length)]
    }

    pub fn remove(&mut self, KeyRef { slot, length }: KeyRef) {
        let (shelf, width) = shelf_for(length);
        let shelf = &mut self.shelves[shelf];
        shelf.free_slots.push(slot);
        self.used_bytes -= width;
        if shelf.free_slots.len() * width == shelf.bytes.len() {
            *shelf = Shelf::default();
        }
    }
}

fn shelf_for(length: u16) -> (usize, usize) {
    let shelf = usize::from(length.saturating_sub(1)) / STEP_BYTES;
    (shelf, (shelf + 1) * STEP_BYTES)
}
