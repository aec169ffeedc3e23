//! The body of the fuzz target for the scan.

use crate::{Image, find};

/// No file makes the scan panic, and none has a site where it has no such instruction.
pub fn withstand(file: &[u8]) {
    if let Some(image) = Image::of_file(file) {
        let instructions = [&[0x0f, 0x05][..], &[0x01, 0x00, 0x00, 0xd4]];
        let has_one = instructions
            .iter()
            .any(|it| file.windows(it.len()).any(|bytes| bytes == *it));
        assert!(has_one || find(&image, |_| true).is_empty());
        assert!(find(&image, |_| false).len() <= find(&image, |_| true).len());
    }
}
