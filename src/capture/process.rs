//! A thread that is stopped in a system call, as /proc shows it.

use std::ffi::{CStr, OsStr};
use std::fs::{self, File};
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use rustix::fs::OFlags;
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, geteuid, pidfd_getfd, pidfd_open};

use super::rules::Transport;

pub struct Thread {
    id: u32,
    memory: File,
}

/// For messages.
pub fn name_of(thread: u32) -> String {
    let program = fs::read_link(format!("/proc/{thread}/exe")).ok();
    let program = program.and_then(|it| Some(it.file_name()?.to_string_lossy().into()));
    program.unwrap_or_else(|| fs::read_to_string(format!("/proc/{thread}/comm")).unwrap_or_default().trim().into())
}

/// The inode of one of a thread's open files.
pub fn inode(thread: u32, descriptor: i32) -> Option<u64> {
    Some(fs::metadata(format!("/proc/{thread}/fd/{descriptor}")).ok()?.ino())
}

/// As a `sockaddr_in` or a `sockaddr_in6`.
fn address_bytes(address: SocketAddr) -> Vec<u8> {
    let start = |family| [(family as u16).to_ne_bytes(), address.port().to_be_bytes()].concat();
    match address.ip() {
        IpAddr::V4(ip) => [&start(libc::AF_INET), &ip.octets()[..], &[0; 8]].concat(),
        IpAddr::V6(ip) => [&start(libc::AF_INET6), &[0; 4][..], &ip.octets(), &[0; 4]].concat(),
    }
}

fn parse_address(bytes: &[u8]) -> Option<SocketAddr> {
    let family = i32::from(u16::from_ne_bytes(*bytes.first_chunk()?));
    let port = u16::from_be_bytes(*bytes.get(2..)?.first_chunk()?);
    let address = match family {
        libc::AF_INET => IpAddr::from(*bytes.get(4..)?.first_chunk::<4>()?),
        libc::AF_INET6 => IpAddr::from(*bytes.get(8..)?.first_chunk::<16>()?),
        _ => return None,
    };
    Some((address, port).into())
}

impl Thread {
    /// Fails for a process that has made itself undumpable, and under Yama for one that is no descendant.
    pub fn open(id: u32) -> io::Result<Self> {
        Ok(Self { id, memory: File::options().read(true).write(true).open(format!("/proc/{id}/mem"))? })
    }

    fn path(&self, rest: impl std::fmt::Display) -> PathBuf {
        format!("/proc/{}/{rest}", self.id).into()
    }

    /// A read stops short at the end of a mapping.
    fn read<'a>(&self, pointer: u64, buffer: &'a mut [u8]) -> &'a [u8] {
        let length = self.memory.read_at(buffer, pointer).unwrap_or(0);
        &buffer[..length]
    }

    /// The internet address at `pointer`.
    pub fn address(&self, pointer: u64, length: u64) -> Option<SocketAddr> {
        let mut buffer = [0; size_of::<libc::sockaddr_in6>()];
        let length = buffer.len().min(length as u32 as usize);
        parse_address(self.read(pointer, &mut buffer[..length]))
    }

    /// The destination in the `msghdr` at `pointer`, which begins with an address's pointer and length.
    pub fn message_address(&self, pointer: u64) -> Option<SocketAddr> {
        let mut buffer = [0; 12];
        let (name, length) = self.read(pointer, &mut buffer).split_first_chunk()?;
        self.address(u64::from_ne_bytes(*name), u32::from_ne_bytes(*length.first_chunk()?).into())
    }

    /// Answers as `getpeername` does: cut to the room at `length_pointer`, which then holds the whole length.
    pub fn write_address(&self, address: SocketAddr, pointer: u64, length_pointer: u64) -> Option<()> {
        let room = u32::from_ne_bytes(*self.read(length_pointer, &mut [0; 4]).first_chunk()?);
        let bytes = address_bytes(address);
        self.memory.write_all_at(&bytes[..bytes.len().min(room as usize)], pointer).ok()?;
        self.memory.write_all_at(&(bytes.len() as u32).to_ne_bytes(), length_pointer).ok()
    }

    /// The path at `pointer`, if it is a program that would run as another user.
    pub fn setuid_program(&self, pointer: u64) -> Option<PathBuf> {
        let mut buffer = [0; libc::PATH_MAX as usize];
        let path = CStr::from_bytes_until_nul(self.read(pointer, &mut buffer)).ok()?;
        let path = Path::new(OsStr::from_bytes(path.to_bytes()));
        let file = self.path("cwd").join(path).metadata().ok()?;
        (file.mode() & libc::S_ISUID != 0 && file.uid() != geteuid().as_raw()).then(|| path.into())
    }

    pub fn transport(&self, descriptor: i32) -> Option<Transport> {
        let mut name = [0; 32];
        rustix::fs::getxattr(self.path(format_args!("fd/{descriptor}")), "system.sockprotoname", &mut name).ok()?;
        match name {
            [b'T', b'C', b'P', ..] | [b'M', b'P', b'T', b'C', b'P', ..] => Some(Transport::Tcp),
            [b'U', b'D', b'P', ..] => Some(Transport::Udp),
            _ => None,
        }
    }

    /// Tells network namespaces apart.
    pub fn network(&self) -> io::Result<PathBuf> {
        fs::read_link(self.path("ns/net"))
    }

    /// The value on the line of a file in /proc that starts with `key`.
    fn field(&self, file: impl std::fmt::Display, key: &str, radix: u32) -> io::Result<u32> {
        let text = fs::read_to_string(self.path(file))?;
        let value = text.lines().find_map(|line| line.strip_prefix(key)).unwrap_or_default();
        u32::from_str_radix(value.trim(), radix).map_err(io::Error::other)
    }

    /// Another handle on one of its open files. Docker's default profile refuses this.
    pub fn duplicate(&self, descriptor: i32) -> io::Result<OwnedFd> {
        let open = |id: u32| pidfd_open(Pid::from_raw(id as i32).ok_or(rustix::io::Errno::SRCH)?, PidfdFlags::empty());
        // Only a process's first thread has the process's id.
        let process = match open(self.id) {
            Ok(process) => process,
            Err(_) => open(self.field("status", "Tgid:", 10)?)?,
        };
        Ok(pidfd_getfd(process, descriptor, PidfdGetfdFlags::empty())?)
    }

    pub fn flags(&self, descriptor: i32) -> io::Result<OFlags> {
        self.field(format_args!("fdinfo/{descriptor}"), "flags:", 8).map(OFlags::from_bits_retain)
    }
}
