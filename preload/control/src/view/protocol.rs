//! What the command and a process say to each other. One datagram asks, and one answers, so a
//! client that stops reading stops being sent to.

/// More than any answer.
pub(super) const LONGEST_ANSWER: usize = 128 << 10;

/// How the abstract name of a process's socket starts. `pid` is the one that it knows itself by.
/// The rest is random, so that nobody can take the name first.
pub fn socket_name_prefix(pid: i32) -> String {
    format!("sidewire/view/{pid}/")
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Question {
    Summary,
    /// The sockets from this descriptor on.
    Sockets(u32),
    /// The connections that have no descriptor any more, from this position on.
    Orphans(u32),
    /// The groups of a descriptor, from this position on.
    Groups(i32, u32),
    StartCapture,
    Frames,
    StopCapture,
}

impl Question {
    pub const LONGEST: usize = 9;

    pub fn encode(self) -> Vec<u8> {
        let (letter, number) = match self {
            Self::Summary => (b'u', 0),
            Self::Sockets(from) => (b's', from),
            Self::Orphans(from) => (b'o', from),
            Self::Groups(fd, from) => {
                return [&b"g"[..], &fd.to_le_bytes(), &from.to_le_bytes()].concat();
            }
            Self::StartCapture => (b'c', 0),
            Self::Frames => (b'f', 0),
            Self::StopCapture => (b'e', 0),
        };
        [&[letter][..], &u32::to_le_bytes(number)].concat()
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let (letter, number) = bytes.split_first()?;
        if let (b'g', ([fd, from], [])) = (letter, number.as_chunks()) {
            return Some(Self::Groups(
                i32::from_le_bytes(*fd),
                u32::from_le_bytes(*from),
            ));
        }
        let number = u32::from_le_bytes(number.try_into().ok()?);
        Some(match letter {
            b'u' => Self::Summary,
            b's' => Self::Sockets(number),
            b'o' => Self::Orphans(number),
            b'c' => Self::StartCapture,
            b'f' => Self::Frames,
            b'e' => Self::StopCapture,
            _ => return None,
        })
    }
}

/// An answer's first byte. An empty datagram only tests whether the client is still there.
pub mod answer {
    pub const JSON: u8 = b'j';
    /// The count of dropped captures in 8 bytes, then the next pieces of the capture.
    pub const FRAMES: u8 = b'f';
    /// The same, and no more will come.
    pub const LAST_FRAMES: u8 = b'l';
    pub const FORBIDDEN: u8 = b'p';
    /// Another client has the capture.
    pub const BUSY: u8 = b'b';
    pub const UNKNOWN: u8 = b'?';
}
