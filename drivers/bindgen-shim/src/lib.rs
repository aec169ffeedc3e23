//! rdma-sys 0.3 builds with bindgen 0.59, which panics under libclang 16 and
//! later. The workspace patches that version with this re-export of a current one.

pub use current::*;
