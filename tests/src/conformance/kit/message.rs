//! `sendmsg` and `recvmsg`, their batched forms, and control messages.

use super::descriptor::dispatch;
use super::*;

const MESSAGE_FLAGS: &[(c_int, &str)] = &[
    (MSG_OOB, "OOB"),
    (MSG_CTRUNC, "CTRUNC"),
    (MSG_TRUNC, "TRUNC"),
    (MSG_EOR, "EOR"),
    (MSG_ERRQUEUE, "ERRQUEUE"),
];
const CONTROL_HEADER: usize = size_of::<cmsghdr>();

/// A control message: level, type and data.
pub type Control = (c_int, c_int, Bytes);

pub fn control(level: c_int, kind: c_int, data: &[u8]) -> Control {
    (level, kind, Bytes(data.to_vec()))
}

/// The buffers behind one `msghdr`.
pub struct Message {
    parts: Vec<Vec<u8>>,
    vectors: Vec<iovec>,
    name: Option<Box<RawAddress>>,
    control: Vec<u8>,
}

/// What `recvmsg` reported.
#[derive(Debug)]
pub struct Received {
    pub length: i64,
    pub parts: Vec<Bytes>,
    pub from: Option<Address>,
    pub flags: Flags,
    pub control: Vec<Control>,
}

impl Message {
    pub fn of(parts: &[&[u8]]) -> Self {
        let mut parts: Vec<_> = parts.iter().map(|part| part.to_vec()).collect();
        let vector = |part: &mut Vec<u8>| iovec {
            iov_base: part.as_mut_ptr().cast(),
            iov_len: part.len(),
        };
        let vectors = parts.iter_mut().map(vector).collect();
        Self {
            parts,
            vectors,
            name: None,
            control: Vec::new(),
        }
    }

    /// Buffers to receive into, filled with dots, with room for a name and control messages.
    pub fn room(lengths: &[usize]) -> Self {
        let parts: Vec<_> = lengths.iter().map(|&length| vec![b'.'; length]).collect();
        let mut message = Self::of(&parts.iter().map(Vec::as_slice).collect::<Vec<_>>());
        message.name = Some(Box::new(RawAddress::empty()));
        message.control_room(256)
    }

    pub fn control_room(mut self, length: usize) -> Self {
        self.control = vec![0; length];
        self
    }

    pub fn to(mut self, address: Address) -> Self {
        self.name = Some(Box::new(address.encode()));
        self
    }

    pub fn with(mut self, (level, kind, Bytes(data)): Control) -> Self {
        self.control
            .extend((CONTROL_HEADER + data.len()).to_ne_bytes());
        self.control
            .extend(level.to_ne_bytes().into_iter().chain(kind.to_ne_bytes()));
        self.control.extend(data);
        self.control
            .resize(self.control.len().next_multiple_of(8), 0);
        self
    }

    pub fn vectors(&self) -> *const iovec {
        self.vectors.as_ptr()
    }

    pub fn parts(&self) -> Vec<Bytes> {
        self.parts.iter().cloned().map(Bytes).collect()
    }

    pub fn header(&mut self) -> msghdr {
        let mut header = msghdr::zeroed();
        (header.msg_iov, header.msg_iovlen) = (self.vectors.as_mut_ptr(), self.vectors.len());
        if let Some(name) = &mut self.name {
            (header.msg_name, header.msg_namelen) = (name.as_mut_ptr().cast(), name.length);
        }
        if !self.control.is_empty() {
            header.msg_control = self.control.as_mut_ptr().cast();
            header.msg_controllen = self.control.len();
        }
        header
    }

    fn received(&self, header: &msghdr, length: i64) -> Received {
        let name = self
            .name
            .as_ref()
            .map(|name| name.with_length(header.msg_namelen));
        Received {
            length,
            parts: self.parts(),
            from: name.and_then(|name| name.decode()),
            flags: Flags {
                bits: header.msg_flags,
                names: MESSAGE_FLAGS,
            },
            control: parse_control(&self.control[..header.msg_controllen]),
        }
    }
}

fn parse_control(mut buffer: &[u8]) -> Vec<Control> {
    let mut messages = Vec::new();
    while buffer.len() >= CONTROL_HEADER {
        let length = usize::from_ne_bytes(buffer[..8].try_into().unwrap());
        let integer =
            |offset: usize| c_int::from_ne_bytes(buffer[offset..][..4].try_into().unwrap());
        messages.push(control(
            integer(8),
            integer(12),
            &buffer[CONTROL_HEADER..length],
        ));
        buffer = buffer.get(length.next_multiple_of(8)..).unwrap_or_default();
    }
    messages
}

fn batch_headers(messages: &mut [Message]) -> Vec<mmsghdr> {
    let header = |message: &mut Message| mmsghdr {
        msg_hdr: message.header(),
        msg_len: 9999,
    };
    messages.iter_mut().map(header).collect()
}

impl Descriptor {
    pub fn send_message(&self, mut message: Message, flags: c_int) -> Outcome<i64> {
        let header = message.header();
        dispatch!(self, SYS_sendmsg, sendmsg(&raw const header, flags))
    }

    pub fn recv_message(&self, mut room: Message, flags: c_int) -> Outcome<Received> {
        let mut header = room.header();
        let length = dispatch!(self, SYS_recvmsg, recvmsg(&raw mut header, flags))?;
        Ok(room.received(&header, length))
    }

    /// The control messages that come with the next datagram.
    pub fn recv_control(&self) -> Outcome<Vec<Control>> {
        Ok(self.recv_message(Message::room(&[16]), 0)?.control)
    }

    /// The count that `sendmmsg` returns, and every `msg_len` afterwards.
    pub fn send_batch(&self, messages: &mut [Message]) -> Outcome<(i64, Vec<c_uint>)> {
        let mut headers = batch_headers(messages);
        let count = call!(sendmmsg(
            self.fd,
            headers.as_mut_ptr(),
            headers.len() as c_uint,
            0
        ))?;
        Ok((count, headers.iter().map(|header| header.msg_len).collect()))
    }

    /// `recvmmsg` into `count` buffers of eight bytes.
    pub fn recv_batch(
        &self,
        count: c_uint,
        flags: c_int,
        timeout: Option<&mut timespec>,
    ) -> Outcome<Vec<Received>> {
        let mut rooms: Vec<_> = (0..count).map(|_| Message::room(&[8])).collect();
        let mut headers = batch_headers(&mut rooms);
        let timeout = timeout.map_or(null_mut(), std::ptr::from_mut);
        let count = call!(recvmmsg(
            self.fd,
            headers.as_mut_ptr(),
            count,
            flags,
            timeout
        ))?;
        let used = rooms.iter().zip(&headers).take(count as usize);
        Ok(used
            .map(|(room, header)| room.received(&header.msg_hdr, header.msg_len.into()))
            .collect())
    }
}
