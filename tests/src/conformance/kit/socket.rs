//! The socket calls, one method each.

use super::descriptor::dispatch;
use super::*;

/// Values of [`Descriptor::state`].
pub const FIN_WAIT_2: u8 = 5;
pub const CLOSED: u8 = 7;

impl Descriptor {
    pub fn socket(domain: c_int, kind: c_int, protocol: c_int) -> Outcome<Self> {
        call!(socket(domain, kind, protocol)).map(Self::own)
    }

    /// The peer's sockets are never dual-stack, so they take IPv4 addresses as such.
    fn encode(&self, address: Address) -> RawAddress {
        if self.is_aside() {
            address.unmapped()
        } else {
            address
        }
        .encode()
    }

    pub fn bind(&self, address: Address) -> Outcome<i64> {
        self.bind_raw(self.encode(address))
    }

    pub fn bind_raw(&self, address: RawAddress) -> Outcome<i64> {
        dispatch!(self, SYS_bind, bind(address.as_ptr(), address.length))
    }

    pub fn connect(&self, address: Address) -> Outcome<i64> {
        self.connect_raw(self.encode(address))
    }

    pub fn connect_raw(&self, address: RawAddress) -> Outcome<i64> {
        dispatch!(self, SYS_connect, connect(address.as_ptr(), address.length))
    }

    pub fn disconnect(&self) -> Outcome<i64> {
        self.may_leave_ring();
        self.connect_raw(RawAddress::empty().with_family(AF_UNSPEC))
    }

    pub fn listen(&self, backlog: c_int) -> Outcome<i64> {
        dispatch!(self, SYS_listen, listen(backlog))
    }

    pub fn accept(&self) -> Outcome<Self> {
        let (address, length) = (null_mut::<sockaddr>(), null_mut::<socklen_t>());
        let fd = dispatch!(self, SYS_accept, accept(address, length))?;
        let accepted = match (self.hidden, self.is_aside()) {
            (true, _) => Self::hide(fd),
            (false, true) => Self::own(fd).set_aside(),
            (false, false) => Self::own(fd),
        };
        accepted.claim_ring();
        Ok(accepted)
    }

    pub fn accept_with(&self, flags: c_int) -> Outcome<(Self, Option<Address>)> {
        let mut from = RawAddress::empty();
        let fd = call!(accept4(self.fd, from.as_mut_ptr(), &mut from.length, flags))?;
        Ok((Self::own(fd), from.decode()))
    }

    pub fn shutdown(&self, how: c_int) -> Outcome<i64> {
        self.may_leave_ring();
        dispatch!(self, SYS_shutdown, shutdown(how))
    }

    pub fn name(&self) -> Outcome<Address> {
        let mut name = RawAddress::empty();
        dispatch!(
            self,
            SYS_getsockname,
            getsockname(name.as_mut_ptr(), &raw mut name.length)
        )?;
        Ok(name.decode().unwrap())
    }

    pub fn peer_name(&self) -> Outcome<Address> {
        let mut name = RawAddress::empty();
        dispatch!(
            self,
            SYS_getpeername,
            getpeername(name.as_mut_ptr(), &raw mut name.length)
        )?;
        Ok(name.decode().unwrap())
    }

    pub fn port(&self) -> u16 {
        self.name().unwrap().0.port()
    }

    pub fn send(&self, data: &[u8], flags: c_int) -> Outcome<i64> {
        if flags & MSG_OOB != 0 {
            self.may_leave_ring();
        }
        let start = data.as_ptr().cast::<c_void>();
        dispatch!(self, SYS_sendto, send(start, data.len(), flags))
    }

    pub fn send_to(&self, data: &[u8], to: Address) -> Outcome<i64> {
        self.send_to_raw(data, 0, self.encode(to))
    }

    pub fn send_to_raw(&self, data: &[u8], flags: c_int, to: RawAddress) -> Outcome<i64> {
        let start = data.as_ptr().cast::<c_void>();
        dispatch!(
            self,
            SYS_sendto,
            sendto(start, data.len(), flags, to.as_ptr(), to.length)
        )
    }

    pub fn recv(&self, length: usize, flags: c_int) -> Outcome<Bytes> {
        filled(length, |buffer| {
            dispatch!(self, SYS_recvfrom, recv(buffer, length, flags))
        })
    }

    /// Whatever can be read without waiting.
    pub fn recv_now(&self) -> Outcome<Bytes> {
        self.recv(1 << 16, MSG_DONTWAIT)
    }

    pub fn recv_from(&self, length: usize) -> Outcome<(Bytes, Option<Address>)> {
        let mut from = RawAddress::empty();
        let (name, name_length) = (from.as_mut_ptr(), &raw mut from.length);
        let data = filled(length, |buffer| {
            dispatch!(
                self,
                SYS_recvfrom,
                recvfrom(buffer, length, 0, name, name_length)
            )
        })?;
        Ok((data, from.decode()))
    }

    pub fn set<T>(&self, level: c_int, option: c_int, value: T) -> Outcome<i64> {
        self.before_setting(level, option);
        let (pointer, length) = (
            (&raw const value).cast::<c_void>(),
            size_of::<T>() as socklen_t,
        );
        dispatch!(
            self,
            SYS_setsockopt,
            setsockopt(level, option, pointer, length)
        )
    }

    pub fn set_bytes(&self, level: c_int, option: c_int, value: &[u8]) -> Outcome<i64> {
        self.before_setting(level, option);
        let (pointer, length) = (value.as_ptr().cast::<c_void>(), value.len() as socklen_t);
        dispatch!(
            self,
            SYS_setsockopt,
            setsockopt(level, option, pointer, length)
        )
    }

    /// Sets an integer option that the case takes for granted.
    pub fn with(self, level: c_int, option: c_int, value: c_int) -> Self {
        self.set(level, option, value).unwrap();
        self
    }

    pub fn get(&self, level: c_int, option: c_int) -> Outcome<c_int> {
        let value = self.get_bytes(level, option, size_of::<c_int>())?;
        Ok(c_int::from_ne_bytes(
            value.0.try_into().expect("an integer"),
        ))
    }

    pub fn get_bytes(&self, level: c_int, option: c_int, room: usize) -> Outcome<Bytes> {
        let mut length = room as socklen_t;
        filled(room, |value| {
            dispatch!(
                self,
                SYS_getsockopt,
                getsockopt(level, option, value, &raw mut length)
            )?;
            Ok(length.into())
        })
    }

    /// Reads and clears `SO_ERROR`.
    pub fn take_error(&self) -> Errno {
        Errno(self.get(SOL_SOCKET, SO_ERROR).unwrap())
    }

    /// The first byte of `TCP_INFO`.
    pub fn state(&self) -> u8 {
        self.get_bytes(IPPROTO_TCP, TCP_INFO, 1).unwrap().0[0]
    }

    pub fn set_linger(&self, seconds: c_int) {
        let value = linger {
            l_onoff: 1,
            l_linger: seconds,
        };
        self.set(SOL_SOCKET, SO_LINGER, value).unwrap();
    }

    /// Closes a connection with a reset.
    pub fn reset(self) {
        self.set_linger(0);
    }

    /// Makes the peer's socket ignore every packet, as if the network lost them.
    pub fn deafen(&self) {
        let mut drop_all = sock_filter {
            code: (BPF_RET | BPF_K) as u16,
            jt: 0,
            jf: 0,
            k: 0,
        };
        let program = sock_fprog {
            len: 1,
            filter: &mut drop_all,
        };
        self.set(SOL_SOCKET, SO_ATTACH_FILTER, program).unwrap();
    }

    pub fn hear_again(&self) {
        self.set(SOL_SOCKET, SO_DETACH_FILTER, 0).unwrap();
    }

    /// Writes until the peer's window and our buffer are both full; returns what was accepted.
    pub fn fill(&self) -> Bytes {
        let chunk = pattern(1 << 15);
        let mut sent = Vec::new();
        // A delayed ACK frees room up to 200 ms later, and then no event need follow.
        let mut rounds_without_progress = 0;
        while rounds_without_progress < 3 {
            match self.send(&chunk, MSG_DONTWAIT) {
                Ok(count) => {
                    sent.extend(&chunk[..count as usize]);
                    rounds_without_progress = 0;
                }
                Err(Errno(EAGAIN)) => {
                    self.may_leave_ring();
                    self.poll(POLLOUT, 100).unwrap();
                    rounds_without_progress += 1;
                }
                Err(error) => panic!("filling the connection: {error:?}"),
            }
        }
        Bytes(sent)
    }
}
