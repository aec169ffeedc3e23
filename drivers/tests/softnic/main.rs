//! softnic itself: that each broken rule gets an mlx5's error, and that the
//! device keeps out of the way of the process and the host that it runs in.

mod bench;
mod flows;
mod guest;
mod objects;
mod offloads;
mod receives;
mod saved_rules;
mod sends;
mod surprises;
