//! Converts the failures of libc calls to [`Errno`], without allocating.

use std::ffi::c_int;
use std::io;

use rustix::io::Errno;

/// Returns the current `errno` if `return_value` is negative.
pub(super) fn check_return_value(return_value: c_int) -> Result<c_int, Errno> {
    if return_value < 0 { Err(to_errno(io::Error::last_os_error())) } else { Ok(return_value) }
}

pub(super) fn to_errno(error: io::Error) -> Errno {
    Errno::from_io_error(&error).unwrap_or(Errno::IO)
}
