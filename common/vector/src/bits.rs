/// A set of points.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Bits(pub Vec<u64>);

impl Bits {
    /// Empty, with room for `points`.
    pub fn new(points: u32) -> Self {
        Self(vec![0; points.div_ceil(64) as usize])
    }

    #[inline]
    pub fn contains(&self, point: u32) -> bool {
        self.0[point as usize / 64] >> (point % 64) & 1 == 1
    }

    /// Returns whether it is new.
    #[inline]
    pub fn insert(&mut self, point: u32) -> bool {
        let (word, bit) = (&mut self.0[point as usize / 64], 1 << (point % 64));
        std::mem::replace(word, *word | bit) & bit == 0
    }

    /// Whether it has room for just so many points, and holds no other.
    pub fn are_of(&self, points: u32) -> bool {
        let mut beyond = points..points.next_multiple_of(64);
        self.0.len() == points.div_ceil(64) as usize && !beyond.any(|point| self.contains(point))
    }

    pub fn count(&self) -> u32 {
        self.0.iter().map(|word| word.count_ones()).sum()
    }
}
