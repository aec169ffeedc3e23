//! `--only` and `--except`: choosing sockets by protocol, address and port.

use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;

use sidewire_drivers::Protocol;

use crate::reason::Reason;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Selection {
    only: Vec<Rule>,
    except: Vec<Rule>,
}

/// What is known of a socket when it is about to be accelerated.
#[derive(Clone, Copy)]
pub enum Candidate {
    Listener(SocketAddr),
    /// The client's port is left out, since the kernel usually picks it at random.
    Connection {
        client: IpAddr,
        server: SocketAddr,
    },
    Datagram {
        local: SocketAddr,
        remote: Option<SocketAddr>,
    },
}

/// `PROTOCOL:ADDRESS/BITS:PORT-PORT`. A part that is left out fits everything.
#[derive(Clone, Debug, PartialEq, Eq)]
struct Rule {
    text: String,
    protocol: Option<Protocol>,
    prefix: Option<Prefix>,
    ports: Option<RangeInclusive<u16>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Prefix {
    address: IpAddr,
    /// How many of the last bits do not count.
    free_bits: u32,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Fit {
    No,
    /// A listener, some of whose connections may fit.
    InPart,
    Yes,
}

impl Selection {
    pub(super) fn set_only(&mut self, list: &str) -> Option<()> {
        Rule::parse_list(list).map(|rules| self.only = rules)
    }

    pub(super) fn set_except(&mut self, list: &str) -> Option<()> {
        Rule::parse_list(list).map(|rules| self.except = rules)
    }

    pub fn is_everything(&self) -> bool {
        self.only.is_empty() && self.except.is_empty()
    }

    pub(super) fn names_any(&self) -> bool {
        !self.only.is_empty()
    }

    /// Fails if a connection to `server` is the kernel's whatever its source turns out to be, so
    /// that no device need be opened to find that out.
    pub fn check_server(&self, server: SocketAddr) -> Result<(), Reason> {
        match self.check(Candidate::Listener(server)) {
            Err(Reason::ChosenByPeer(_)) => Ok(()),
            verdict => verdict,
        }
    }

    /// Fails if the rules leave the socket to the kernel.
    pub fn check(&self, candidate: Candidate) -> Result<(), Reason> {
        match best_fit(&self.except, candidate) {
            Some((Fit::Yes, rule)) => return Err(Reason::Excepted(rule.text.clone())),
            Some((Fit::InPart, rule)) => return Err(Reason::ChosenByPeer(rule.text.clone())),
            Some((Fit::No, _)) | None => {}
        }
        match best_fit(&self.only, candidate) {
            Some((Fit::No, _)) => Err(Reason::NotSelected),
            Some((Fit::InPart, rule)) => Err(Reason::ChosenByPeer(rule.text.clone())),
            Some((Fit::Yes, _)) | None => Ok(()),
        }
    }
}

fn best_fit(rules: &[Rule], candidate: Candidate) -> Option<(Fit, &Rule)> {
    let fits = rules.iter().map(|rule| (rule.fit(candidate), rule));
    fits.max_by_key(|&(fit, _)| fit)
}

impl Rule {
    fn parse_list(list: &str) -> Option<Vec<Self>> {
        list.split(',').map(str::trim).map(Self::parse).collect()
    }

    fn parse(text: &str) -> Option<Self> {
        let (protocol, rest) = match text.split_once(':').unwrap_or((text, "")) {
            ("tcp", rest) => (Some(Protocol::Tcp), rest),
            ("udp", rest) => (Some(Protocol::Udp), rest),
            _ => (None, text),
        };
        let (prefix, ports) = match (Prefix::parse(rest), rest.rsplit_once(':')) {
            (Some(prefix), _) => (Some(prefix), None),
            (None, None) if matches!(text, "tcp" | "udp") => (None, None),
            (None, None) => (None, Some(super::range(rest)?)),
            (None, Some(("", ports))) => (None, Some(super::range(ports)?)),
            (None, Some((prefix, ports))) => {
                (Some(Prefix::parse(prefix)?), Some(super::range(ports)?))
            }
        };
        let has_port_zero = ports.as_ref().is_some_and(|ports| ports.contains(&0));
        (!has_port_zero).then(|| Self {
            text: text.to_owned(),
            protocol,
            prefix,
            ports,
        })
    }

    fn fit(&self, candidate: Candidate) -> Fit {
        let (protocol, ends) = match candidate {
            Candidate::Listener(local) => (Protocol::Tcp, [local; 2]),
            Candidate::Connection { client, server } => {
                (Protocol::Tcp, [(client, server.port()).into(), server])
            }
            Candidate::Datagram { local, remote } => {
                (Protocol::Udp, [local, remote.unwrap_or(local)])
            }
        };
        let has_port = |ports: &RangeInclusive<u16>| ends.iter().any(|e| ports.contains(&e.port()));
        let has_address = |prefix: Prefix| ends.iter().any(|end| prefix.contains(end.ip()));
        if self.protocol.is_some_and(|ours| ours != protocol)
            || !self.ports.as_ref().is_none_or(has_port)
        {
            Fit::No
        } else if self.prefix.is_none_or(has_address) {
            Fit::Yes
        } else if matches!(candidate, Candidate::Listener(_)) {
            Fit::InPart
        } else {
            Fit::No
        }
    }
}

impl Prefix {
    /// An IPv6 one stands in brackets, which keep its last group from being taken for a port.
    fn parse(text: &str) -> Option<Self> {
        let bracketed = text.strip_prefix('[').and_then(|t| t.strip_suffix(']'));
        let text = bracketed.unwrap_or(text);
        let (address, length) = text.split_once('/').unzip();
        let address = address.unwrap_or(text);
        let (address, width) = match bracketed {
            Some(_) => (IpAddr::V6(address.parse().ok()?), 128_u32),
            None => (IpAddr::V4(address.parse().ok()?), 32),
        };
        let length = length.map_or(Some(width), |length| length.parse().ok())?;
        let free_bits = width.checked_sub(length)?;
        Some(Self { address, free_bits })
    }

    fn contains(self, address: IpAddr) -> bool {
        let difference = match (self.address, address.to_canonical()) {
            (IpAddr::V4(ours), IpAddr::V4(theirs)) => (ours.to_bits() ^ theirs.to_bits()).into(),
            (IpAddr::V6(ours), IpAddr::V6(theirs)) => ours.to_bits() ^ theirs.to_bits(),
            _ => return false,
        };
        difference.checked_shr(self.free_bits).unwrap_or(0) == 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn selection(only: &str, except: &str) -> Selection {
        let rules = |list: &str| match list {
            "" => Vec::new(),
            list => Rule::parse_list(list).expect(list),
        };
        Selection {
            only: rules(only),
            except: rules(except),
        }
    }

    fn connection(client: &str, server: &str) -> Candidate {
        Candidate::Connection {
            client: client.parse().unwrap(),
            server: server.parse().unwrap(),
        }
    }

    #[test]
    fn every_part_of_a_rule_must_fit() {
        let order = connection("10.0.0.1", "10.0.1.5:9000");
        let chooses = |rule| selection(rule, "").check(order).is_ok();
        for rule in
            "tcp 9000 :9000 tcp:8000-9000 10.0.0.1 10.0.1.4/31:9000 0.0.0.0/0 udp,tcp".split(' ')
        {
            assert!(chooses(rule), "{rule}");
        }
        for rule in "udp 9001 udp:9000 10.0.0.2 tcp:10.0.1.5:22 10.0.1.6/31 [::/0]".split(' ') {
            assert!(!chooses(rule), "{rule}");
        }
    }

    #[test]
    fn ipv6_stands_in_brackets_and_mapped_addresses_are_ipv4() {
        let rules = selection("tcp:[fd00::/64]:443, [::1], 10.0.0.0/8", "");
        assert_eq!(rules.check(connection("::", "[fd00::9]:443")), Ok(()));
        assert_eq!(rules.check(connection("::", "[::ffff:10.1.1.1]:1")), Ok(()));
        let other = connection("::", "[fd00:0:0:1::9]:443");
        assert_eq!(rules.check(other), Err(Reason::NotSelected));
    }

    #[test]
    fn an_exception_wins_and_is_named() {
        let feed = Candidate::Datagram {
            local: "0.0.0.0:5000".parse().unwrap(),
            remote: Some("10.0.0.2:53".parse().unwrap()),
        };
        assert_eq!(selection("udp:5000", "tcp").check(feed), Ok(()));
        let excepted = Err(Reason::Excepted("udp:53".into()));
        assert_eq!(selection("udp:5000", "udp:53,22").check(feed), excepted);
    }

    #[test]
    fn a_listener_whose_connections_may_differ_leaves_the_choice_to_accept() {
        let listener = Candidate::Listener("0.0.0.0:80".parse().unwrap());
        let later = Err(Reason::ChosenByPeer("10.0.0.9".into()));
        assert_eq!(selection("10.0.0.9", "").check(listener), later);
        assert_eq!(selection("", "10.0.0.9").check(listener), later);
        assert_eq!(
            selection("10.0.0.9,80", "10.0.0.9:22").check(listener),
            Ok(())
        );
    }

    #[test]
    fn a_bad_rule_is_refused() {
        let lists = "tcp, tcp: : sctp 0 9-8 65536 10.0.0 10.0.0.0/33 fd00::1 [10.0.0.1] host:80";
        for list in lists.split(' ') {
            assert_eq!(Rule::parse_list(list), None, "{list:?}");
        }
    }
}
