//! The prefetcher in front of a side buffer, on the access patterns that it should and should not
//! predict.

use std::collections::VecDeque;

use memtrade_prefetch::Prefetcher;

const SIDE_BUFFER_PAGES: usize = 64;
const ACCESSES: u32 = 10_000;

#[derive(Default)]
struct Reader {
    prefetcher: Prefetcher,
    side_buffer: VecDeque<u32>,
    hits: usize,
    /// How many pages each miss prefetched.
    windows: Vec<usize>,
}

impl Reader {
    fn after(pages: impl IntoIterator<Item = u32>) -> Self {
        let mut reader = Self::default();
        reader.read(pages);
        reader
    }

    fn read(&mut self, pages: impl IntoIterator<Item = u32>) {
        for page in pages {
            if let Some(place) = self.side_buffer.iter().position(|&held| held == page) {
                self.side_buffer.remove(place);
                self.prefetcher.note_hit(page);
                self.hits += 1;
            } else {
                let held = self.side_buffer.len();
                self.side_buffer.extend(self.prefetcher.note_miss(page));
                self.windows.push(self.side_buffer.len() - held);
                self.side_buffer.drain(..self.side_buffer.len().saturating_sub(SIDE_BUFFER_PAGES));
            }
        }
    }

    fn prefetched(&self) -> usize {
        self.windows.iter().sum()
    }

    fn coverage(&self) -> f64 {
        self.hits as f64 / (self.hits + self.windows.len()) as f64
    }

    fn accuracy(&self) -> f64 {
        self.hits as f64 / self.prefetched() as f64
    }
}

fn random_pages(among: u32) -> impl Iterator<Item = u32> {
    let mut random = fastrand::Rng::with_seed(1);
    std::iter::repeat_with(move || random.u32(..among))
}

#[test]
fn covers_scans_of_any_stride_in_either_direction() {
    for stride in [1, 10, -1, -10, 4097] {
        let pages =
            (0..ACCESSES).map(|turn| (1_u32 << 30).wrapping_add_signed(stride * turn as i32));
        let reader = Reader::after(pages);
        // One miss brings eight hits, so 8/9 is the most there can be.
        assert!(reader.coverage() >= 0.88, "stride {stride}: {}", reader.coverage());
        assert!(reader.accuracy() >= 0.99, "stride {stride}: {}", reader.accuracy());
    }
}

#[test]
fn prefetches_almost_nothing_on_random_access() {
    for among in [64, 1 << 18] {
        let reader = Reader::after(random_pages(among).take(ACCESSES as usize));
        assert!(reader.prefetched() <= 10, "{} among {among} pages", reader.prefetched());
    }
}

#[test]
fn prefetches_nothing_for_two_interleaved_strides_or_one_repeated_page() {
    let interleaved = (0..ACCESSES).flat_map(|turn| [turn * 2, 1_000_000 + turn * 5]);
    assert_eq!(Reader::after(interleaved).prefetched(), 0);
    assert_eq!(Reader::after([7; 100]).prefetched(), 0);
}

#[test]
fn the_window_doubles_with_hits_and_halves_without() {
    // Five equal steps are the first majority among eight.
    let mut reader = Reader::after(0..33);
    assert_eq!(reader.windows, [0, 0, 0, 0, 0, 1, 2, 4, 8, 8]);

    reader.windows.clear();
    reader.read(random_pages(1 << 30).take(7));
    assert_eq!(reader.windows, [8, 4, 2, 1, 0, 0, 0]);
}

#[test]
fn the_window_is_the_power_of_two_above_the_hits() {
    for (hits, window) in [(0, 1), (1, 2), (2, 4), (3, 4), (4, 8), (7, 8), (8, 8), (1000, 8)] {
        let mut prefetcher = Reader::after(0..6).prefetcher;
        (6..6 + hits).for_each(|page| prefetcher.note_hit(page));
        assert_eq!(prefetcher.note_miss(6 + hits).count(), window, "after {hits} hits");
    }
}

#[test]
fn a_scan_stays_covered_across_stray_faults() {
    let mut strays = random_pages(1 << 30);
    let with_strays = (0..ACCESSES).flat_map(|page| {
        std::iter::once(page).chain(if page % 20 == 19 { strays.next() } else { None })
    });
    let reader = Reader::after(with_strays);
    assert!(reader.coverage() >= 0.8, "{}", reader.coverage());
}

#[test]
fn guesses_with_the_last_trend_while_hits_go_on() {
    let mut prefetcher = Reader::after((0..100).map(|turn| turn * 3)).prefetcher;
    random_pages(1 << 30).take(32).for_each(|page| prefetcher.note_hit(page));
    assert!(prefetcher.note_miss(1000).eq((1..=8).map(|ahead| 1000 + 3 * ahead)));
}

#[test]
fn hits_without_any_trend_prefetch_nothing() {
    let mut prefetcher = Prefetcher::default();
    prefetcher.note_hit(5);
    assert_eq!(prefetcher.note_miss(90).count(), 0);
}

#[test]
fn stops_at_both_ends_of_the_page_numbers() {
    let mut rising = Reader::after(u32::MAX - 100..u32::MAX - 2).prefetcher;
    assert!(rising.note_miss(u32::MAX - 2).eq([u32::MAX - 1, u32::MAX]));
    let mut falling = Reader::after((3..100).rev()).prefetcher;
    assert!(falling.note_miss(2).eq([1, 0]));
}
