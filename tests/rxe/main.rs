//! Unmodified programs over the real libibverbs and Soft-RoCE. `tests/rxe/run` starts these.

mod device;
mod rig;
mod traffic;
