//! A child *borrows* the sockets and epoll sets that it inherits: they stay with their *owner* until
//! the child first uses one. It then asks for that one over a *channel*, and the owner hands it back
//! into the kernel socket that both hold.
//!
//! A borrowed file keeps the number that it had in its owner. The owner hands it back before it closes
//! that number, and the borrower asks for it before it makes a duplicate.

pub(crate) mod borrowers;
pub(crate) mod channel;
pub(crate) mod ledger;
pub(crate) mod program;
