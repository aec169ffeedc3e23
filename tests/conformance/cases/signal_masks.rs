//! The calls that wait under a signal mask of their own.

use crate::kit::*;

cases! {
    WAITS: [masks_let_a_signal_in, masks_keep_a_signal_out, pending_signal_and_ready_socket],
}

/// Each call that waits, under a signal mask, for a socket or its set to become readable.
type MaskedWait = fn(&Descriptor, &Epoll, &sigset_t) -> Outcome<i64>;

const MASKED_WAITS: [(&str, MaskedWait); 4] = [
    ("ppoll", |socket, _, mask| {
        call!(ppoll(&mut poll_entry(socket.fd, POLLIN), 1, null(), mask))
    }),
    ("pselect", |socket, _, mask| {
        call!(pselect(
            socket.fd + 1,
            &mut descriptor_set(&[socket.fd]),
            null_mut(),
            null_mut(),
            null(),
            mask
        ))
    }),
    ("epoll_pwait", |_, epoll, mask| {
        call!(epoll_pwait(
            epoll.0.fd,
            &mut epoll_event { events: 0, u64: 0 },
            1,
            -1,
            mask
        ))
    }),
    ("epoll_pwait2", |_, epoll, mask| {
        call!(epoll_pwait2(
            epoll.0.fd,
            &mut epoll_event { events: 0, u64: 0 },
            1,
            null(),
            mask
        ))
    }),
];

fn masks_let_a_signal_in() {
    handle(SIGUSR1, count_signal, SA_RESTART);
    let (ours, _peer) = connection();
    let (epoll, nothing) = (Epoll::watching(&ours, EPOLLIN), signal_set(&[]));
    mask(SIG_BLOCK, SIGUSR1);
    for (name, wait) in MASKED_WAITS {
        see!(
            name,
            (
                interrupted(|| wait(&ours, &epoll, &nothing)),
                signals_handled(),
                is_masked(SIGUSR1)
            )
        );
        Waiter::current().signal(SIGUSR1);
        see!(
            name,
            (
                wait(&ours, &epoll, &nothing),
                signals_handled(),
                is_masked(SIGUSR1)
            )
        );
    }
}

fn masks_keep_a_signal_out() {
    handle(SIGUSR1, count_signal, 0);
    let (ours, peer) = connection();
    let (epoll, blocked) = (Epoll::watching(&ours, EPOLLIN), signal_set(&[SIGUSR1]));
    for (name, wait) in MASKED_WAITS {
        let signal_then_send = |waiter: Waiter| {
            waiter.signal(SIGUSR1);
            waiter.await_blocked();
            see!(name, signals_handled());
            peer.write(b"x")
        };
        let result = blocked_until(|| wait(&ours, &epoll, &blocked), signal_then_send);
        see!(
            name,
            (result, signals_handled(), is_masked(SIGUSR1), ours.read(1))
        );
    }
}

/// A ready descriptor wins, and the signal stays pending.
fn pending_signal_and_ready_socket() {
    handle(SIGUSR1, count_signal, 0);
    let (ours, peer) = connection();
    let epoll = Epoll::watching(&ours, EPOLLIN);
    peer.deliver(b"x", &ours);
    mask(SIG_BLOCK, SIGUSR1);
    for (name, wait) in MASKED_WAITS {
        Waiter::current().signal(SIGUSR1);
        see!(
            name,
            (wait(&ours, &epoll, &signal_set(&[])), signals_handled())
        );
    }
}
