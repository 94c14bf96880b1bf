//! The steps between recent faults, and the one that most of them take.

/// The last `LENGTH` steps. A trend is looked for in the newest `LENGTH / SPLIT` of them first.
#[derive(Clone, Debug)]
pub(crate) struct History<const LENGTH: usize, const SPLIT: usize> {
    /// A ring. Zero stands for no step, since repeating a page predicts nothing.
    steps: [i64; LENGTH],
    newest: usize,
    last_page: Option<u32>,
}

impl<const LENGTH: usize, const SPLIT: usize> Default for History<LENGTH, SPLIT> {
    fn default() -> Self {
        Self { steps: [0; LENGTH], newest: 0, last_page: None }
    }
}

impl<const LENGTH: usize, const SPLIT: usize> History<LENGTH, SPLIT> {
    /// Returns the step that led to `page`.
    pub fn record(&mut self, page: u32) -> i64 {
        let last_page = self.last_page.replace(page).unwrap_or(page);
        let step = i64::from(page) - i64::from(last_page);
        self.newest = (self.newest + 1) % LENGTH;
        self.steps[self.newest] = step;
        step
    }

    /// The majority of the narrowest window that has one. Each window is twice the last.
    pub fn trend(&self) -> Option<i64> {
        std::iter::successors(Some(LENGTH / SPLIT), |width| Some(width * 2))
            .take_while(|&width| width <= LENGTH)
            .find_map(|width| self.majority(width))
            .filter(|&step| step != 0)
    }

    /// Boyer and Moore's vote names the only possible majority, and a count confirms it.
    fn majority(&self, width: usize) -> Option<i64> {
        let window = (0..width).map(|age| self.steps[(self.newest + LENGTH - age) % LENGTH]);
        let (mut candidate, mut lead) = (0, 0);
        for step in window.clone() {
            if lead == 0 {
                candidate = step;
            }
            lead += if step == candidate { 1 } else { -1 };
        }
        (window.filter(|&step| step == candidate).count() > width / 2).then_some(candidate)
    }
}

#[cfg(test)]
mod tests {
    use super::History;

    fn trends<const LENGTH: usize, const SPLIT: usize>(pages: &[u32]) -> Vec<Option<i64>> {
        let mut history = History::<LENGTH, SPLIT>::default();
        let after = |&page| {
            history.record(page);
            history.trend()
        };
        pages.iter().map(after).collect()
    }

    /// The paper states the trend at t3, t7, t8 and t15; the rest follow from its rule.
    #[test]
    fn follows_the_worked_example_of_leap() {
        let pages = [
            0x48, 0x45, 0x42, 0x3F, 0x3C, 0x02, 0x04, 0x06, 0x08, 0x0A, 0x0C, 0x10, 0x39, 0x12,
            0x14, 0x16,
        ];
        let found = trends::<8, 2>(&pages);
        assert_eq!([found[3], found[7], found[8], found[15]], [Some(-3), None, Some(2), Some(2)]);
        assert_eq!(found[..3], [None; 3]);
        assert_eq!(found[4..7], [Some(-3), Some(-3), None]);
        assert_eq!(found[9..15], [Some(2); 6]);
    }

    #[test]
    fn half_is_no_majority() {
        assert_eq!(trends::<4, 1>(&[0, 1, 2, 10, 30])[4], None);
        assert_eq!(trends::<4, 1>(&[0, 1, 2, 10, 11])[4], Some(1));
    }

    #[test]
    fn a_new_trend_wins_while_the_old_one_still_fills_the_history() {
        let pages: Vec<u32> = (0..=40).chain((1..=5).map(|turn| 40 + 7 * turn)).collect();
        assert_eq!(trends::<32, 4>(&pages)[44..], [Some(1), Some(7)]);
    }
}
