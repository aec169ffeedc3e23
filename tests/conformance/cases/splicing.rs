//! `sendfile` and `splice`.

use crate::kit::*;

cases! {
    CONNECTIONS: [sendfile_offsets, sendfile_large, splice_in_and_out],
    IPV4: [
        sendfile_without_blocking, sendfile_errors, sendfile_as_a_datagram, splice_without_blocking,
        splice_waits, splice_loses_nothing_when_full, splice_into_a_small_pipe, splice_errors,
        splice_as_a_proxy,
    ],
}

fn position(file: &Descriptor) -> Outcome<i64> {
    call!(lseek(file.fd, 0, SEEK_CUR))
}

fn splice_between(
    from: &Descriptor,
    to: &Descriptor,
    length: usize,
    flags: c_uint,
) -> Outcome<i64> {
    from.may_leave_ring();
    to.may_leave_ring();
    call!(splice(
        from.fd,
        null_mut(),
        to.fd,
        null_mut(),
        length,
        flags
    ))
}

fn sendfile_offsets() {
    let ((ours, peer), file) = (connection(), file_holding(b"0123456789"));
    see!((
        call!(sendfile(ours.fd, file.fd, null_mut(), 3)),
        position(&file)
    ));
    let mut offset = 6;
    see!((
        call!(sendfile(ours.fd, file.fd, &mut offset, 99)),
        offset,
        position(&file)
    ));
    see!((call!(sendfile64(ours.fd, file.fd, &mut offset, 99)), offset));
    see!(call!(sendfile(ours.fd, file.fd, null_mut(), 0)));
    see!((
        call!(sendfile64(ours.fd, file.fd, null_mut(), 2)),
        position(&file)
    ));
    drop(ours);
    see!(peer.read_to_end());
}

fn sendfile_large() {
    let ((ours, peer), file) = (connection(), file_holding(&pattern(2 << 20)));
    see!(together(
        || call!(sendfile(ours.fd, file.fd, null_mut(), 1 << 30)),
        || peer.read_exactly(2 << 20)
    ));
}

fn sendfile_without_blocking() {
    let ((ours, peer), data) = (narrow_connection(), pattern(1 << 20));
    let (ours, file) = (ours.nonblocking(), file_holding(&data));
    let count = call!(sendfile(ours.fd, file.fd, null_mut(), data.len())).unwrap();
    see!((count < data.len() as i64, position(&file) == Ok(count)));
    let rest = ours.fill();
    see!(call!(sendfile(ours.fd, file.fd, null_mut(), data.len())));
    see!(position(&file) == Ok(count));
    drop(ours);
    see!(peer.read_to_end() == Ok(Bytes([&data[..count as usize], &rest.0].concat())));
}

fn sendfile_errors() {
    let ((ours, peer), file, (reader, writer)) = (connection(), file_holding(b"data"), new_pipe());
    writer.write(b"x").unwrap();
    peer.deliver(b"incoming", &ours);
    see!(call!(sendfile(ours.fd, 555, null_mut(), 1)));
    see!(call!(sendfile(ours.fd, writer.fd, null_mut(), 1)));
    see!(call!(sendfile(ours.fd, reader.fd, &mut 0, 1)));
    see!(call!(sendfile(ours.fd, reader.fd, null_mut(), 1)));
    see!(call!(sendfile(ours.fd, file.fd, &mut -1, 1)));
    ours.may_leave_ring();
    see!(call!(sendfile(file.fd, ours.fd, null_mut(), 1)));
    see!(
        "into a pipe",
        call!(sendfile(writer.fd, ours.fd, null_mut(), 2))
    );
    see!((reader.read(16), ours.read(16)));
}

fn sendfile_as_a_datagram() {
    let ((ours, peer), file) = (connected_datagram_pair(), file_holding(b"one datagram"));
    exchange(&ours, &peer);
    carried_by(Carrier::Kernel);
    see!(call!(sendfile(ours.fd, file.fd, null_mut(), 12)));
    see!(peer.read(99));
}

fn splice_in_and_out() {
    let ((ours, peer), (reader, writer)) = (connection(), new_pipe());
    writer.write(b"outbound").unwrap();
    see!(splice_between(&reader, &ours, 3, 0));
    see!(splice_between(&reader, &ours, 99, SPLICE_F_MOVE));
    see!(peer.read_exactly(8));
    peer.deliver(b"inbound", &ours);
    see!((splice_between(&ours, &writer, 2, 0), ours.unread()));
    see!(splice_between(&ours, &writer, 99, 0));
    see!(reader.read(99));
    drop((peer, writer));
    see!(splice_between(&reader, &ours, 99, 0));
    see!(splice_between(&ours, &new_pipe().1, 0, 0));
    let (_reader, writer) = new_pipe();
    see!(splice_between(&ours, &writer, 99, 0));
}

fn splice_without_blocking() {
    let ((ours, _peer), (reader, writer)) = (connection(), new_pipe());
    see!(splice_between(&reader, &ours, 1, SPLICE_F_NONBLOCK));
    see!(splice_between(&ours.nonblocking(), &writer, 1, 0));
}

fn splice_waits() {
    let ((ours, peer), (reader, writer)) = (connection(), new_pipe());
    see!(blocked_until(
        || splice_between(&reader, &ours, 9, 0),
        |_| writer.write(b"out")
    ));
    see!(peer.read(9));
    see!(blocked_until(
        || splice_between(&ours, &writer, 9, 0),
        |_| peer.write(b"in")
    ));
    see!(reader.read(9));
}

fn splice_loses_nothing_when_full() {
    let ((ours, peer), (reader, writer)) = (narrow_connection(), new_pipe());
    let (sent, ours) = (ours.fill(), ours.nonblocking());
    writer.write(&pattern(30_000)).unwrap();
    see!((
        splice_between(&reader, &ours, 30_000, SPLICE_F_NONBLOCK),
        reader.unread()
    ));
    see!(peer.read_exactly(sent.0.len()) == sent);
    let drain = || {
        eventually(|| {
            let _ = splice_between(&reader, &ours, 30_000, SPLICE_F_NONBLOCK);
            reader.unread() == Ok(0)
        })
    };
    see!(together(drain, || peer.read_exactly(30_000)));
}

fn splice_into_a_small_pipe() {
    let ((ours, peer), (reader, writer)) = (connection(), new_pipe());
    writer.fcntl(F_SETPIPE_SZ, 4096).unwrap();
    writer.write(&[0; 4096]).unwrap();
    peer.deliver(&pattern(20_000), &ours);
    see!((
        splice_between(&ours, &writer, 20_000, SPLICE_F_NONBLOCK),
        ours.unread()
    ));
    reader.read_exactly(4096);
    let mut moved = Vec::new();
    while moved.len() < 20_000 {
        let count = splice_between(&ours, &writer, 20_000, 0).unwrap();
        moved.extend(reader.read_exactly(count as usize).0);
    }
    see!(Bytes(moved));
}

fn splice_errors() {
    let ((ours, peer), (reader, writer), file) = (connection(), new_pipe(), file_holding(b"data"));
    peer.deliver(b"kept", &ours);
    writer.write(b"x").unwrap();
    see!((
        splice_between(&file, &ours, 1, 0),
        splice_between(&ours, &file, 1, 0)
    ));
    see!(splice_between(&ours, &ours, 1, 0));
    see!((
        splice_between(&writer, &ours, 1, 0),
        splice_between(&ours, &reader, 1, 0)
    ));
    see!(call!(splice(reader.fd, &mut 0, ours.fd, null_mut(), 1, 0)));
    see!(call!(splice(ours.fd, &mut 0, writer.fd, null_mut(), 1, 0)));
    drop(reader);
    see!(splice_between(&ours, &writer, 1, 0));
    see!(ours.read(16));
}

fn splice_as_a_proxy() {
    let ((inbound, client), (outbound, server), (reader, writer)) =
        (connection(), connection(), new_pipe());
    let relay = || {
        while let count @ 1.. = splice_between(&inbound, &writer, 1 << 16, 0).unwrap() {
            let mut left = count;
            while left > 0 {
                left -= splice_between(&reader, &outbound, left as usize, 0).unwrap();
            }
        }
    };
    let use_it = || {
        (
            transfer(&client, &server, 1 << 20),
            client.shutdown(SHUT_WR),
        )
    };
    see!(together(relay, use_it));
}
