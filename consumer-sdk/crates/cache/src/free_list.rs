//! Free runs of an address space, merged with their neighbours and found by best fit.

use std::collections::{BTreeMap, BTreeSet};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Run {
    pub start: u64,
    pub length: u32,
}

impl Run {
    fn end(&self) -> u64 {
        self.start + u64::from(self.length)
    }
}

#[derive(Default)]
pub(crate) struct FreeList {
    by_start: BTreeMap<u64, u32>,
    by_length: BTreeSet<(u32, u64)>,
    free_bytes: u64,
}

impl FreeList {
    pub fn free_bytes(&self) -> u64 {
        self.free_bytes
    }

    pub fn holes(&self) -> usize {
        self.by_start.len()
    }

    /// `length` bytes from the smallest hole that has them.
    pub fn take(&mut self, length: u32) -> Option<Run> {
        let &(hole_length, start) = self.by_length.range((length, 0)..).next()?;
        self.remove(Run { start, length: hole_length });
        let taken = Run { start, length };
        if hole_length > length {
            self.insert(Run { start: taken.end(), length: hole_length - length });
        }
        Some(taken)
    }

    /// `length` bytes if one hole has them, or else the largest hole.
    pub fn take_up_to(&mut self, length: u32) -> Option<Run> {
        let &(largest, _) = self.by_length.last()?;
        self.take(length.min(largest))
    }

    pub fn give(&mut self, mut run: Run) {
        if let Some((&start, &length)) = self.by_start.range(..run.start).next_back()
            && (Run { start, length }).end() == run.start
        {
            self.remove(Run { start, length });
            run = Run { start, length: length + run.length };
        }
        if let Some(&length) = self.by_start.get(&run.end()) {
            self.remove(Run { start: run.end(), length });
            run.length += length;
        }
        self.insert(run);
    }

    /// Drops the holes that start within `range`.
    pub fn forget(&mut self, range: Run) {
        while let Some((&start, &length)) = self.by_start.range(range.start..range.end()).next() {
            self.remove(Run { start, length });
        }
    }

    fn insert(&mut self, run: Run) {
        self.by_start.insert(run.start, run.length);
        self.by_length.insert((run.length, run.start));
        self.free_bytes += u64::from(run.length);
    }

    fn remove(&mut self, run: Run) {
        self.by_start.remove(&run.start);
        self.by_length.remove(&(run.length, run.start));
        self.free_bytes -= u64::from(run.length);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const ALL: Run = Run { start: 1 << 32, length: 4096 };

    proptest! {
        #[test]
        fn no_byte_is_given_twice_and_all_merge_again(
            steps in prop::collection::vec((1..600u32, any::<prop::sample::Index>(), 0..3), 0..200),
        ) {
            let mut list = FreeList::default();
            list.give(ALL);
            let mut taken: Vec<Run> = Vec::new();
            for (length, victim, action) in steps {
                let run = match action {
                    0 => list.take(length),
                    1 => list.take_up_to(length),
                    _ if taken.is_empty() => None,
                    _ => {
                        list.give(taken.swap_remove(victim.index(taken.len())));
                        None
                    }
                };
                if let Some(run) = run {
                    prop_assert!(ALL.start <= run.start && run.end() <= ALL.end());
                    prop_assert!(taken.iter().all(|t| t.end() <= run.start || run.end() <= t.start));
                    taken.push(run);
                }
                let used: u64 = taken.iter().map(|run| u64::from(run.length)).sum();
                prop_assert_eq!(list.free_bytes() + used, u64::from(ALL.length));
            }
            taken.into_iter().for_each(|run| list.give(run));
            prop_assert_eq!(list.take(ALL.length), Some(ALL));
        }
    }
}
