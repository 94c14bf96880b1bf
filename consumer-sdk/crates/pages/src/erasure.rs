//! Cuts sealed bytes into splits, and joins them from any that suffice.
//!
//! Splits lie side by side in one buffer, the data first, so the buffer starts with the sealed
//! bytes. Replicas all lie at its start.

use std::ops::Range;

use reed_solomon_simd::Error;
use reed_solomon_simd::rate::{DefaultRateDecoder, DefaultRateEncoder, RateDecoder, RateEncoder};

use crate::PAGE_BYTES;
use crate::durability::{Columns, Layout, each_column};
use crate::locators::Remembering;

pub(crate) struct Erasure {
    layout: Layout,
    coders: Option<(DefaultRateEncoder<Remembering>, DefaultRateDecoder<Remembering>)>,
}

impl Erasure {
    pub fn new(layout: Layout) -> Self {
        let coders = layout.is_coded().then(|| {
            let (data, parity) = (layout.needed, layout.width - layout.needed);
            let (bytes, engine) = (layout.split_bytes(PAGE_BYTES), Remembering::default);
            let encoder = DefaultRateEncoder::new(data, parity, bytes, engine(), None);
            let decoder = DefaultRateDecoder::new(data, parity, bytes, engine(), None);
            (encoder.expect("the code is small"), decoder.expect("the code is small"))
        });
        let mut erasure = Self { layout, coders };
        // The library builds its tables on first use, which must not fall on the I/O path.
        let mut splits = erasure.new_buffer();
        erasure.cut(&[0; PAGE_BYTES], &mut splits);
        let _ = erasure.join(&mut splits, layout.all() << 1 & layout.all(), PAGE_BYTES);
        erasure
    }

    pub fn new_buffer(&self) -> Box<[u8]> {
        vec![0; self.span(self.layout.width - 1, PAGE_BYTES).end].into()
    }

    /// Where in a buffer one split lies.
    pub fn span(&self, column: usize, sealed_bytes: usize) -> Range<usize> {
        let bytes = self.layout.split_bytes(sealed_bytes);
        let start = if self.layout.is_coded() { column * bytes } else { 0 };
        start..start + bytes
    }

    pub fn cut(&mut self, sealed: &[u8], splits: &mut [u8]) {
        let (Layout { needed, width }, bytes) =
            (self.layout, self.layout.split_bytes(sealed.len()));
        let (data, parity) = splits.split_at_mut(needed * bytes);
        data[..sealed.len()].copy_from_slice(sealed);
        data[sealed.len()..].fill(0);
        let Some((encoder, _)) = &mut self.coders else { return };
        let mut encode = || -> Result<(), Error> {
            encoder.reset(needed, width - needed, bytes)?;
            data.chunks(bytes).try_for_each(|split| encoder.add_original_shard(split))?;
            for (coded, split) in encoder.encode()?.recovery_iter().zip(parity.chunks_mut(bytes)) {
                split.copy_from_slice(coded);
            }
            Ok(())
        };
        encode().expect("the splits fit the code");
    }

    /// Restores the data splits from those `present`, if they suffice.
    #[must_use]
    pub fn join(&mut self, splits: &mut [u8], present: Columns, sealed_bytes: usize) -> bool {
        let (Layout { needed, width }, bytes) =
            (self.layout, self.layout.split_bytes(sealed_bytes));
        let lacks_data = (present.trailing_ones() as usize) < needed;
        let Some((_, decoder)) = self.coders.as_mut().filter(|_| lacks_data) else {
            return self.layout.suffice(present);
        };
        let mut decode = || -> Result<(), Error> {
            decoder.reset(needed, width - needed, bytes)?;
            for column in each_column(present) {
                let split = &splits[column * bytes..][..bytes];
                match column.checked_sub(needed) {
                    None => decoder.add_original_shard(column, split)?,
                    Some(index) => decoder.add_recovery_shard(index, split)?,
                }
            }
            for (column, split) in decoder.decode()?.restored_original_iter() {
                splits[column * bytes..][..bytes].copy_from_slice(split);
            }
            Ok(())
        };
        decode().is_ok()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::durability::MAX_WIDTH;

    fn survives(erasure: &mut Erasure, sealed: &[u8], lost: &[usize]) -> bool {
        let mut splits = erasure.new_buffer();
        erasure.cut(sealed, &mut splits);
        let present = lost.iter().fold(erasure.layout.all(), |left, column| left & !(1 << column));
        let mut fetched = vec![0xee; splits.len()];
        for span in each_column(present).map(|column| erasure.span(column, sealed.len())) {
            fetched[span.clone()].copy_from_slice(&splits[span]);
        }
        let is_joined = erasure.join(&mut fetched, present, sealed.len());
        assert!(!is_joined || fetched.starts_with(sealed), "wrong bytes after losing {lost:?}");
        is_joined
    }

    fn layout_and_order_of_loss() -> impl Strategy<Value = (Layout, Vec<usize>)> {
        (1..=MAX_WIDTH).prop_flat_map(|width| {
            let layout = (1..=width.max(2) - 1).prop_map(move |needed| Layout { needed, width });
            (layout, Just(Vec::from_iter(0..width)).prop_shuffle())
        })
    }

    proptest! {
        #[test]
        fn any_r_losses_decode_and_one_more_is_an_error(
            (layout, order) in layout_and_order_of_loss(),
            length in 1..=PAGE_BYTES,
            seed: u64,
        ) {
            let (mut erasure, spare) = (Erasure::new(layout), layout.width - layout.needed);
            let mut sealed = vec![0; length];
            fastrand::Rng::with_seed(seed).fill(&mut sealed);
            // The second time, the locators are remembered ones.
            for _ in 0..2 {
                prop_assert!(survives(&mut erasure, &sealed, &order[..spare]));
                prop_assert!(!survives(&mut erasure, &sealed, &order[..=spare]));
            }
        }
    }

    #[test]
    fn every_pair_of_losses_from_eight_plus_two_decodes() {
        let mut erasure = Erasure::new(Layout { needed: 8, width: 10 });
        let sealed: Vec<u8> = (0..PAGE_BYTES).map(|index| (index * 31 % 251) as u8).collect();
        for lost in (0..10).flat_map(|first| (0..first).map(move |second| [first, second])) {
            assert!(survives(&mut erasure, &sealed, &lost));
        }
    }
}
