//! The sets and maps of nftables, sorted for lookup.

use super::verdict::Verdict;

#[derive(Debug, Default, PartialEq)]
pub(super) struct Set {
    pub(super) key_length: usize,
    pub(super) shape: Shape,
    /// Its elements can come or go without a notice.
    pub(super) is_volatile: bool,
    /// Its elements have limits or quotas, which a lookup uses up.
    pub(super) is_metered: bool,
    pub(super) elements: Vec<Element>,
    pub(super) catch_all: Option<Data>,
    /// Each verdict among the data, once.
    verdicts: Vec<Verdict>,
    /// For each of the `Ranges`, which of those up to it reaches furthest.
    furthest: Vec<usize>,
}

#[derive(Debug, Default, PartialEq)]
pub(super) enum Shape {
    #[default]
    Keys,
    /// An element opens an interval, which lasts until the next element.
    Boundaries,
    /// An element has a range for each field of a concatenation. These are the fields' lengths.
    Ranges(Vec<usize>),
}

#[derive(Debug, PartialEq)]
pub(super) struct Element {
    pub(super) key: Box<[u8]>,
    pub(super) last_key: Option<Box<[u8]>>,
    /// `None` for a boundary that only closes an interval.
    pub(super) data: Option<Data>,
}

#[derive(Debug, PartialEq)]
pub(super) enum Data {
    /// Empty in a set that is not a map.
    Value(Box<[u8]>),
    Verdict(Verdict),
}

pub(super) enum Found<'a> {
    Nothing,
    This(&'a Data),
    Unknown,
}

impl Element {
    fn last(&self) -> &[u8] {
        self.last_key.as_ref().unwrap_or(&self.key)
    }

    fn covers(&self, key: &[u8], fields: &[usize]) -> bool {
        let mut start = 0;
        fields.iter().all(|length| {
            let field = start..start + length;
            start += length.next_multiple_of(4);
            let [low, key, high] = [&self.key, key, self.last()].map(|key| key.get(field.clone()));
            low <= key && key <= high
        })
    }
}

impl Set {
    /// Call this once all the elements are in.
    pub(super) fn index(&mut self) {
        // Where one interval closes and the next opens, the opening must be found.
        (self.elements)
            .sort_unstable_by(|a, b| (&a.key, a.data.is_some()).cmp(&(&b.key, b.data.is_some())));
        let data = self.elements.iter().flat_map(|element| &element.data);
        self.verdicts = (data.chain(&self.catch_all))
            .filter_map(|data| match data {
                Data::Verdict(verdict) => Some(*verdict),
                Data::Value(_) => None,
            })
            .collect();
        self.verdicts.sort_unstable();
        self.verdicts.dedup();
        if let Shape::Ranges(_) = self.shape {
            let mut best = 0;
            for (index, element) in self.elements.iter().enumerate() {
                if element.last() > self.elements[best].last() {
                    best = index;
                }
                self.furthest.push(best);
            }
        }
    }

    pub(super) fn verdicts(&self) -> &[Verdict] {
        &self.verdicts
    }

    /// A key of `None` is not known. `work` is raised by the number of elements scanned.
    pub(super) fn look_up(&self, key: Option<&[u8]>, work: &mut usize) -> Found<'_> {
        let key = match key {
            _ if self.is_volatile => return Found::Unknown,
            Some(key) => key,
            None if self.elements.is_empty() => &[],
            None => return Found::Unknown,
        };
        let count = self.elements.partition_point(|each| *each.key <= *key);
        let nearest = self.elements[..count].last();
        let element = match &self.shape {
            Shape::Keys => nearest.filter(|element| *element.key == *key),
            Shape::Boundaries => nearest,
            Shape::Ranges(fields) => {
                let mut covering = (0..count)
                    .rev()
                    .take_while(|&index| self.elements[self.furthest[index]].last() >= key)
                    .inspect(|_| *work += 1)
                    .map(|index| &self.elements[index])
                    .filter(|element| element.covers(key, fields));
                let first = covering.next();
                // Linux chooses between overlapping ranges by the order in which they were added.
                if first.is_some_and(|first| covering.any(|other| other.data != first.data)) {
                    return Found::Unknown;
                }
                first
            }
        };
        let data = element.and_then(|element| element.data.as_ref());
        (data.or(self.catch_all.as_ref())).map_or(Found::Nothing, Found::This)
    }
}
