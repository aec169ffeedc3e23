//! Finding `svc #0`. Such sites are not rewritten, so one that matters keeps its process with the
//! kernel.

use std::ffi::c_long;

use crate::Site;
use crate::image::Segment;

const SUPERVISOR_CALL: u32 = 0xd400_0001;
const NUMBER_REGISTER: u32 = 8;
/// Room for six arguments to be set after the number.
const LOOK_BACK: usize = 12;

pub(crate) fn find(code: &Segment<'_>, matters: &impl Fn(c_long) -> bool, sites: &mut Vec<Site>) {
    let (words, _) = code.bytes.as_chunks();
    for (index, word) in words.iter().enumerate() {
        if u32::from_le_bytes(*word) == SUPERVISOR_CALL {
            let before = words[..index].iter().rev().take(LOOK_BACK);
            if number(before.map(|word| u32::from_le_bytes(*word))).is_none_or(matters) {
                sites.push(Site::unrewritable(code.address + 4 * index as u64));
            }
        }
    }
}

/// The constant that a `movz` has put in `x8`, going backwards as far as a branch.
fn number(mut before: impl Iterator<Item = u32>) -> Option<c_long> {
    let is_branch = |word: u32| word >> 26 & 0b111 == 0b101;
    // The destination, and the second one of a pair of loads.
    let may_write = |word: u32| {
        word & 31 == NUMBER_REGISTER
            || word >> 27 & 0b111 == 0b101 && word >> 10 & 31 == NUMBER_REGISTER
    };
    let word = before.find(|&word| is_branch(word) || may_write(word))?;
    (word & 0x7fe0_0000 == 0x5280_0000).then_some((word >> 5 & 0xffff).into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_site_counts_unless_its_number_is_known_not_to_matter() {
        const SET_98: u32 = 0xd280_0c48;
        const SET_63: u32 = 0x5280_07e8;
        const COPY_X0: u32 = 0xaa00_03e8;
        const CLEAR_X1: u32 = 0xd280_0001;
        const RETURN: u32 = 0xd65f_03c0;
        let count = |before: &[u32]| {
            let words = before.iter().chain(&[SUPERVISOR_CALL]);
            let bytes: Vec<u8> = words.flat_map(|word| word.to_le_bytes()).collect();
            let code = Segment {
                address: 0,
                bytes: &bytes,
                is_code: true,
                offset: 0,
            };
            let mut sites = Vec::new();
            find(&code, &|number| number == 63, &mut sites);
            sites.len()
        };
        assert_eq!(count(&[SET_98, CLEAR_X1]), 0);
        assert_eq!(count(&[SET_63, CLEAR_X1]), 1);
        assert_eq!(count(&[SET_98, COPY_X0]), 1);
        assert_eq!(count(&[SET_98, RETURN]), 1);
    }
}
