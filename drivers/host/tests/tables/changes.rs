use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::sockopt::set_socket_recv_buffer_size;
use sidewire_host::{Change, Host, LinkWatch};

use crate::{drain, interface, ip, near_host, wait_until};

fn is_readable(host: &Host) -> bool {
    let descriptor = host.changes_descriptor();
    let mut set = [PollFd::new(&descriptor, PollFlags::IN)];
    poll(&mut set, Some(&Timespec::default())).unwrap() == 1
}

#[test]
fn each_table_announces_its_changes() {
    let (_lab, host) = near_host();
    for (command, change) in [
        ("link set eth0 mtu 1400", Change::Links),
        ("link set eth0 address 02:00:00:00:00:07", Change::Links),
        ("address add 198.18.0.7/24 dev eth0", Change::Addresses),
        ("address delete 198.18.0.7/24 dev eth0", Change::Addresses),
        ("address add 2001:db8::7/64 dev eth0", Change::Addresses),
        ("route add default via 198.18.0.2", Change::Routes),
        ("route delete default", Change::Routes),
        ("-6 route add default via 2001:db8::2", Change::Routes),
        ("rule add fwmark 1 table 9", Change::Routes),
        ("-6 rule add fwmark 1 table 9", Change::Routes),
        ("nexthop add id 1 via 198.18.0.2 dev eth0", Change::Routes),
        ("link delete eth0", Change::Links),
    ] {
        drain(&host);
        ip(command);
        wait_until(|| is_readable(&host) && drain(&host).contains(&change));
    }
}

#[test]
fn a_query_is_no_change_and_draining_clears_the_descriptor() {
    let (_lab, host) = near_host();
    wait_until(|| {
        drain(&host);
        host.interfaces().unwrap();
        !is_readable(&host)
    });
}

#[test]
fn lost_notices_are_reported_last() {
    let (_lab, host) = near_host();
    set_socket_recv_buffer_size(host.changes_descriptor(), 0).unwrap();
    for last in 0..10 {
        ip(&format!("address add 198.19.0.{last} dev eth0"));
    }
    assert_eq!(drain(&host).last(), Some(&Change::Overflow));
    ip("rule add fwmark 1 table 9");
    assert!(drain(&host).contains(&Change::Routes));
}

#[test]
fn a_watch_follows_its_interface_to_the_end() {
    let (lab, _host) = near_host();
    let watch = LinkWatch::open(lab.near.interface().index).unwrap();
    ip("link set eth0 mtu 1400");
    assert!(watch.take_notices());
    assert_eq!(watch.interface().unwrap().mtu, 1400);
    wait_until(|| !watch.take_notices());
    ip("link delete eth0");
    assert!(watch.take_notices());
    assert_eq!(watch.interface(), Err(rustix::io::Errno::NODEV));
}

#[test]
fn a_host_without_changes_answers_and_reports_nothing() {
    let (_lab, _host) = near_host();
    let host = Host::without_changes().unwrap();
    ip("link set eth0 mtu 1400");
    assert_eq!(interface(&host, "eth0").mtu, 1400);
    assert!(!is_readable(&host) && drain(&host).is_empty());
}
