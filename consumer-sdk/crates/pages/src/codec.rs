//! Turns a page into the sealed bytes that every tier holds, and back.

use lz4_flex::block::{self, CompressTable};
use memtrade_transport::{Protection, Sealer, Tag};

use crate::frames::UNITS_PER_FRAME;
use crate::{PAGE_BYTES, Page};

/// Compressing to more than this saves no unit of space.
const MOST_COMPRESSED_BYTES: usize = PAGE_BYTES - PAGE_BYTES / UNITS_PER_FRAME;

/// What the index needs to open a page. A version belongs to one write of one page.
#[derive(Clone, Copy)]
pub(crate) struct Seal {
    pub version: u64,
    pub tag: Tag,
    pub length: u16,
}

pub(crate) struct Codec {
    sealer: Sealer,
    table: Option<CompressTable>,
    scratch: Box<[u8]>,
}

impl Codec {
    pub fn new(compress: bool) -> Self {
        Self {
            sealer: Sealer::new(Protection::Encrypt),
            table: compress.then(CompressTable::small),
            scratch: vec![0; block::get_maximum_output_size(PAGE_BYTES)].into(),
        }
    }

    pub fn seal(&mut self, page: &Page) -> (Seal, &[u8]) {
        let compress = |table| block::compress_into_with_table(page, &mut self.scratch, table).ok();
        let compressed = self.table.as_mut().and_then(compress);
        let length = compressed.filter(|&it| it <= MOST_COMPRESSED_BYTES).unwrap_or(PAGE_BYTES);
        let sealed = &mut self.scratch[..length];
        if length == PAGE_BYTES {
            sealed.copy_from_slice(page);
        }
        let (version, tag) = self.sealer.encrypt(sealed);
        (Seal { version, tag, length: length as u16 }, sealed)
    }

    /// Whether `sealed` starts with the bytes of this seal. Only then does `page` hold the page.
    #[must_use]
    pub fn open(
        &mut self,
        Seal { version, tag, length }: Seal,
        sealed: &[u8],
        page: &mut Page,
    ) -> bool {
        let sealed = &sealed[..length.into()];
        if sealed.len() == PAGE_BYTES {
            page.copy_from_slice(sealed);
            return self.sealer.decrypt(version, tag, page);
        }
        let compressed = &mut self.scratch[..sealed.len()];
        compressed.copy_from_slice(sealed);
        self.sealer.decrypt(version, tag, compressed)
            && block::decompress_into(compressed, page).is_ok_and(|bytes| bytes == PAGE_BYTES)
    }

    /// Tells a bad split from its sound siblings. It can be short, since it never leaves the
    /// index and the joined page must still pass its own full tag.
    pub fn split_tag(&self, version: u64, column: usize, split: &[u8]) -> u32 {
        u128::from_le_bytes(self.sealer.tag_part(version, column as u8, split)) as u32
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn noise_then_zeros(noisy_bytes: usize) -> Page {
        let mut page = [0; PAGE_BYTES];
        fastrand::Rng::with_seed(1).fill(&mut page[..noisy_bytes]);
        page
    }

    #[test]
    fn a_page_shrinks_only_if_it_can_and_may_and_comes_back_the_same() {
        let cases = [(true, 1000, 1000..1100), (true, 4096, 4096..4097), (false, 9, 4096..4097)];
        for (compress, noisy_bytes, lengths) in cases {
            let (mut codec, page) = (Codec::new(compress), noise_then_zeros(noisy_bytes));
            let (seal, sealed) = codec.seal(&page);
            let (sealed, mut opened) = (sealed.to_vec(), [1; PAGE_BYTES]);
            assert!(lengths.contains(&sealed.len()));
            assert!(sealed.windows(8).all(|bytes| bytes != &page[..8]));
            assert!(codec.open(seal, &sealed, &mut opened) && opened == page);
        }
    }

    #[test]
    fn altered_and_stale_bytes_do_not_open() {
        for page in [noise_then_zeros(100), noise_then_zeros(PAGE_BYTES)] {
            let mut codec = Codec::new(true);
            let stale = codec.seal(&page).1.to_vec();
            let (seal, sealed) = codec.seal(&page);
            let mut altered = sealed.to_vec();
            altered[50] ^= 1;
            assert!(!codec.open(seal, &stale, &mut [0; PAGE_BYTES]));
            assert!(!codec.open(seal, &altered, &mut [0; PAGE_BYTES]));
        }
    }

    #[test]
    fn a_split_is_bound_to_its_version_its_column_and_its_bytes() {
        let codec = Codec::new(true);
        let right = codec.split_tag(1, 0, b"ab");
        for (version, column, split) in [(2, 0, b"ab"), (1, 1, b"ab"), (1, 0, b"ac")] {
            assert_ne!(codec.split_tag(version, column, split), right);
        }
    }
}
