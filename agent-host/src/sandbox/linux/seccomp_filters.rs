//! The seccomp filters: network sockets, and system calls that bypass Landlock.

use std::collections::BTreeMap;

use seccompiler::SeccompCmpOp::{Eq, MaskedEq, Ne};
use seccompiler::{
    BackendError, BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule, sock_filter,
};

/// A call is denied if any of its rules matches, or if it has none.
type SyscallRules = BTreeMap<i64, Vec<SeccompRule>>;

const ALWAYS_DENIED_SYSCALLS: [i64; 23] = [
    // io_uring opens sockets without the system calls that are filtered here.
    libc::SYS_io_uring_setup,
    libc::SYS_io_uring_enter,
    libc::SYS_io_uring_register,
    // Keyrings, System V objects and message queues are shared by all of a user's processes, and have no path.
    libc::SYS_add_key,
    libc::SYS_keyctl,
    libc::SYS_request_key,
    libc::SYS_shmget,
    libc::SYS_shmat,
    libc::SYS_shmctl,
    libc::SYS_msgget,
    libc::SYS_msgsnd,
    libc::SYS_msgrcv,
    libc::SYS_msgctl,
    libc::SYS_semget,
    libc::SYS_semop,
    libc::SYS_semtimedop,
    libc::SYS_semctl,
    libc::SYS_mq_open,
    libc::SYS_mq_unlink,
    // Kernel interfaces that builds do not need.
    libc::SYS_bpf,
    libc::SYS_perf_event_open,
    libc::SYS_userfaultfd,
    libc::SYS_syslog,
];

/// Filters the calling thread and everything that it starts.
pub(super) fn restrict_thread(allow_network: bool, allow_unix_sockets: bool) -> seccompiler::Result<()> {
    seccompiler::apply_filter(&compile_filter(
        build_sandbox_escape_rules()?,
        SeccompAction::Errno(libc::EPERM as u32),
    )?)?;
    // A distinct errno, by which `run_command` recognizes a denied socket in a command's output.
    seccompiler::apply_filter(&compile_filter(
        build_socket_rules(allow_network, allow_unix_sockets)?,
        SeccompAction::Errno(libc::ENETDOWN as u32),
    )?)
}

/// Builds a filter that forwards to the supervisor every system call that sends a signal or sets a descriptor's signal
/// owner.
pub(super) fn build_signal_filter() -> Result<BpfProgram, BackendError> {
    const F_SETOWN_EX: i32 = 15;
    const FIOSETOWN: i32 = 0x8901;
    const SIOCSPGRP: i32 = 0x8902;
    let signal_syscalls = [
        libc::SYS_tkill,
        libc::SYS_tgkill,
        libc::SYS_rt_sigqueueinfo,
        libc::SYS_rt_tgsigqueueinfo,
        libc::SYS_pidfd_send_signal,
    ];
    let mut syscall_rules: SyscallRules = signal_syscalls.into_iter().map(|syscall| (syscall, Vec::new())).collect();
    // 0 is the caller's own group.
    syscall_rules.insert(libc::SYS_kill, vec![build_rule(0, Ne, 0)?]);
    syscall_rules.insert(libc::SYS_fcntl, vec![build_rule(1, Eq, libc::F_SETOWN)?, build_rule(1, Eq, F_SETOWN_EX)?]);
    syscall_rules.insert(libc::SYS_ioctl, vec![build_rule(1, Eq, FIOSETOWN)?, build_rule(1, Eq, SIOCSPGRP)?]);
    // seccompiler has no user-notification action, so `Log` is compiled and then replaced.
    let mut program = compile_filter(syscall_rules, SeccompAction::Log)?;
    for instruction in &mut program {
        if (instruction.code.into(), instruction.k) == (libc::BPF_RET | libc::BPF_K, libc::SECCOMP_RET_LOG) {
            instruction.k = libc::SECCOMP_RET_USER_NOTIF;
        }
    }
    Ok(program)
}

fn build_rule(index: u8, comparison: SeccompCmpOp, value: i32) -> Result<SeccompRule, BackendError> {
    SeccompRule::new(vec![build_condition(index, comparison, value)?])
}

fn build_condition(index: u8, comparison: SeccompCmpOp, value: i32) -> Result<SeccompCondition, BackendError> {
    SeccompCondition::new(index, SeccompCmpArgLen::Dword, comparison, value.cast_unsigned().into())
}

fn build_sandbox_escape_rules() -> Result<SyscallRules, BackendError> {
    let mut syscall_rules: SyscallRules =
        ALWAYS_DENIED_SYSCALLS.into_iter().map(|syscall| (syscall, Vec::new())).collect();
    let sets_limits_condition = SeccompCondition::new(2, SeccompCmpArgLen::Qword, Ne, 0)?;
    syscall_rules
        .insert(libc::SYS_prlimit64, vec![SeccompRule::new(vec![build_condition(0, Ne, 0)?, sets_limits_condition])?]);
    // Like limits, priorities and CPU sets can be changed on any process of the same user. 0 is the caller.
    for syscall in
        [libc::SYS_sched_setaffinity, libc::SYS_sched_setattr, libc::SYS_sched_setparam, libc::SYS_sched_setscheduler]
    {
        syscall_rules.insert(syscall, vec![build_rule(0, Ne, 0)?]);
    }
    const IOPRIO_WHO_PROCESS: i32 = 1;
    for (syscall, process) in
        [(libc::SYS_setpriority, libc::PRIO_PROCESS as i32), (libc::SYS_ioprio_set, IOPRIO_WHO_PROCESS)]
    {
        syscall_rules.insert(syscall, vec![build_rule(0, Ne, process)?, build_rule(1, Ne, 0)?]);
    }

    // A datagram socket can send to any path, even if it was made as one of a pair. Raw means datagram here.
    let build_datagram_rule =
        |kind| SeccompRule::new(vec![build_condition(0, Eq, libc::AF_UNIX)?, build_condition(1, MaskedEq(0xf), kind)?]);
    for syscall in [libc::SYS_socket, libc::SYS_socketpair] {
        syscall_rules
            .insert(syscall, vec![build_datagram_rule(libc::SOCK_DGRAM)?, build_datagram_rule(libc::SOCK_RAW)?]);
    }
    Ok(syscall_rules)
}

fn build_socket_rules(allow_network: bool, allow_unix_sockets: bool) -> Result<SyscallRules, BackendError> {
    let mut allowed_families = vec![libc::AF_UNSPEC];
    if allow_unix_sockets {
        allowed_families.push(libc::AF_UNIX);
    }
    if allow_network {
        allowed_families.extend([libc::AF_INET, libc::AF_INET6, libc::AF_NETLINK]);
    }
    let denied_family_conditions =
        allowed_families.into_iter().map(|family| build_condition(0, Ne, family)).collect::<Result<_, _>>()?;
    // Programs list the machine's addresses through netlink's routing protocol, and need no other.
    let denied_netlink_conditions =
        vec![build_condition(0, Eq, libc::AF_NETLINK)?, build_condition(2, Ne, libc::NETLINK_ROUTE)?];
    Ok(SyscallRules::from([
        (
            libc::SYS_socket,
            vec![SeccompRule::new(denied_family_conditions)?, SeccompRule::new(denied_netlink_conditions)?],
        ),
        (libc::SYS_socketpair, vec![build_rule(0, Ne, libc::AF_UNIX)?]),
    ]))
}

fn compile_filter(syscall_rules: SyscallRules, match_action: SeccompAction) -> Result<BpfProgram, BackendError> {
    let filter =
        SeccompFilter::new(syscall_rules, SeccompAction::Allow, match_action, std::env::consts::ARCH.try_into()?)?;
    // x32 calls pass seccompiler's check of the architecture under other numbers, so deny them all first.
    const X32_SYSCALL_BIT: u32 = 0x4000_0000;
    let build_instruction = |code: u32, k, jf| sock_filter { code: code as u16, jt: 0, jf, k };
    let mut program = vec![
        build_instruction(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        build_instruction(libc::BPF_JMP | libc::BPF_JGE | libc::BPF_K, X32_SYSCALL_BIT, 1),
        build_instruction(libc::BPF_RET | libc::BPF_K, SeccompAction::Errno(libc::ENOSYS as u32).into(), 0),
    ];
    program.extend(BpfProgram::try_from(filter)?);
    Ok(program)
}
