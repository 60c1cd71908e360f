//! Finds the ports that a command listens on, from `/proc` rather than from what it prints.

use std::collections::HashSet;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::{fs, io};

const TCP_LISTEN_STATE: &str = "0A";

/// Returns the TCP addresses that the descendants of `root_pid` listen on, sorted by port.
pub(crate) fn list_listening_addresses(root_pid: u32) -> io::Result<Vec<SocketAddr>> {
    let mut socket_inodes = HashSet::new();
    let mut pending_pids = list_children(root_pid);
    while let Some(pid) = pending_pids.pop() {
        pending_pids.extend(list_children(pid));
        socket_inodes.extend(list_proc_entries(pid, "fd").filter_map(|descriptor| {
            let target = fs::read_link(descriptor).ok()?;
            target.to_str()?.strip_prefix("socket:[")?.strip_suffix(']')?.parse::<u64>().ok()
        }));
    }
    // The second table is missing where IPv6 is off.
    let tables = fs::read_to_string("/proc/net/tcp")? + &fs::read_to_string("/proc/net/tcp6").unwrap_or_default();
    let owned_sockets =
        tables.lines().filter_map(parse_listening_socket).filter(|(_, inode)| socket_inodes.contains(inode));
    let mut addresses: Vec<_> = owned_sockets.map(|(address, _)| address).collect();
    addresses.sort_by_key(SocketAddr::port);
    Ok(addresses)
}

/// Lists `/proc/{pid}/{directory}`, which is empty if the process has exited.
fn list_proc_entries(pid: u32, directory: &str) -> impl Iterator<Item = PathBuf> {
    fs::read_dir(format!("/proc/{pid}/{directory}")).into_iter().flatten().flatten().map(|entry| entry.path())
}

fn list_children(pid: u32) -> Vec<u32> {
    let child_lists: String =
        list_proc_entries(pid, "task").filter_map(|task| fs::read_to_string(task.join("children")).ok()).collect();
    child_lists.split_whitespace().filter_map(|id| id.parse().ok()).collect()
}

/// Parses the address and inode in a `row` of `/proc/net/tcp`, if its socket is listening.
fn parse_listening_socket(row: &str) -> Option<(SocketAddr, u64)> {
    let columns: Vec<_> = row.split_whitespace().collect();
    let [_, local_address, _, TCP_LISTEN_STATE, _, _, _, _, _, inode, ..] = columns[..] else { return None };
    let (address, port) = local_address.split_once(':')?;
    // The address is printed as 32-bit words in the machine's own byte order.
    let big_endian_bytes = hex::decode(address).ok()?;
    let bytes: Vec<u8> =
        big_endian_bytes.as_chunks().0.iter().flat_map(|&word| u32::from_be_bytes(word).to_ne_bytes()).collect();
    let address =
        <[u8; 4]>::try_from(&bytes[..]).map(IpAddr::from).or(<[u8; 16]>::try_from(&bytes[..]).map(IpAddr::from));
    Some((SocketAddr::new(address.ok()?, u16::from_str_radix(port, 16).ok()?), inode.parse().ok()?))
}
